"""What is computed: a graph of stages, its reference evaluation, and the rewrites that keep its meaning."""

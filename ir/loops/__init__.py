"""How a stage is computed: its loop nest, and the steps that change it."""

"""The tuning loop: a strategy proposes, the GPU or the model scores, and the store remembers."""

"""2:4 structured sparsity."""

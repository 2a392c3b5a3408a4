"""The `min-norm` attack."""

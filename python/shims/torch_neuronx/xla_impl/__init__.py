"""Of the XLA-based package, the decorator that kernels import from here."""

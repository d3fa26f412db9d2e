"""Of the vendor's compiler, only the helpers that its clients import."""

"""Measures the `opentrn` command against vendor-compiled files, XLA and hardware traces. See README.md."""

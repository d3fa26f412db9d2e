"""The element types and annotations of the older NKI, which clients import. Kernels use the `nki` package."""

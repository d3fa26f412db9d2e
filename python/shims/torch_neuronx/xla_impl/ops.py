"""`nki_jit`, PyTorch's decorator for kernels before there was `nki.jit`."""

import inspect
from collections.abc import Callable
from typing import Any


def nki_jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Makes a function a kernel, of the generation of NKI whose `language` its module imported."""
    import neuronxcc.nki
    import nki

    if func is None:
        return lambda later: nki_jit(later, **options)
    imported = {id(value) for value in getattr(inspect.unwrap(func), "__globals__", {}).values()}
    is_current = id(nki.language) in imported and id(neuronxcc.nki.language) not in imported
    return (nki.jit if is_current else neuronxcc.nki.nki_jit)(func, **options)

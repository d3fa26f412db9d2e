"""An operator as a custom call in a JAX graph."""

from collections.abc import Sequence
from typing import Any

import jax

from ._hlo import TARGET, Described


def call(config: str, inputs: Sequence[Any], outputs: Sequence[Described]) -> list[Any]:
    results = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in outputs]
    settings: dict[str, Any] = {"custom_call_api_version": 2, "legacy_backend_config": config}
    return list(jax.ffi.ffi_call(TARGET, results, vmap_method="sequential", **settings)(*inputs))

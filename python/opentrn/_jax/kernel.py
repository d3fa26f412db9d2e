"""NKI kernels under `jax.jit`, on the platform `neuron`."""

from math import prod
from typing import Any

import jax
import numpy as np

from .._errors import ProgramError, UnsupportedError
from ..nki._embedded import TARGET, Embedded
from ..nki._layout import dense
from ..nki._program import Result
from ..nki._sharing import refuse_lost_writes
from . import PLATFORM


def _view(port: jax.Array, result: Result) -> jax.Array:
    flat = port.reshape(-1).view(result.dtype._host)
    if result.strides == dense(result.shape):
        return flat[result.offset : result.offset + prod(result.shape)].reshape(result.shape)
    return flat[result.offset + np.tensordot(result.strides, np.indices(result.shape), 1)]


def call_kernel(kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    call = Embedded(kernel, arguments, named, jax.local_devices(backend=PLATFORM)[0].device_kind)
    if call.obstacle:
        raise UnsupportedError(f"not supported: a kernel that {call.obstacle} inside jax.jit; call it outside")
    refuse_lost_writes(call.program, call.leaves, under_jit=True)
    if (findings := call.findings()) and findings.errors:
        raise ProgramError(f"the program failed its check\n{findings}")
    varying = {axis for value in call.inputs.values() for axis in jax.typeof(value).manual_axis_type.varying}
    outputs = jax.ffi.ffi_call(
        TARGET,
        [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in call.outputs],
        vmap_method="sequential",
        custom_call_api_version=2,
        legacy_backend_config=call.text(),
    )(*call.inputs.values())
    outputs = [
        jax.lax.pcast(each, tuple(varying - jax.typeof(each).manual_axis_type.varying), to="varying")
        for each in outputs
    ]
    return call.results({**call.inputs, **dict(zip((port.name for port in call.outputs), outputs, strict=True))}, _view)

"""An operator as a graph of its own, on NumPy arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compile import CompiledModel, compile
from .._errors import InputError
from .._native import Graph

TARGET = "OpentrnOperator"
# A shape, and NumPy's name for a type.
Described = tuple[tuple[int, ...], str]

_HLO_TYPES = {"bool": "pred", "bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_HLO_TYPES |= {
    f"{kind}{bits}": f"{letter}{bits}" for kind, letter in [("int", "s"), ("uint", "u")] for bits in (8, 16, 32, 64)
}
_HLO_TYPES |= {f"float8_{form}": f"f8{form}" for form in ("e3m4", "e4m3", "e4m3fn", "e5m2")}


def type_name(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _HLO_TYPES:
        raise InputError(f"an operator cannot take {name}; its types are {', '.join(_HLO_TYPES)}")
    return name


@functools.lru_cache(maxsize=64)
def _compiled(config: str, inputs: tuple[Described, ...], outputs: tuple[Described, ...]) -> CompiledModel:
    graph = Graph()
    operands = [graph.parameter(_HLO_TYPES[name], shape) for shape, name in inputs]
    parts = [(_HLO_TYPES[name], shape) for shape, name in outputs]
    results = graph.emit_tuple("custom-call", parts, *operands, custom_call_target=TARGET, backend_config=config)
    return compile(graph.text("operator", results))


def call(config: str, inputs: Sequence[Any], outputs: Sequence[Described]) -> list[Any]:
    arrays = [np.asarray(each) for each in inputs]
    model = _compiled(config, tuple((each.shape, type_name(each.dtype.name)) for each in arrays), tuple(outputs))
    results = [np.zeros(shape, dtype) for shape, dtype in outputs]

    def declared(array: np.ndarray, spec: Any) -> np.ndarray:
        """The NEFF has no empty tensors, and holds some types as others."""
        native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        return native.reshape(-1).view(spec.dtype).reshape(spec.shape)

    given = map(declared, [each for each in arrays if each.size], model.inputs)
    wanted = map(declared, [each for each in results if each.size], model.outputs)
    model.run(list(given), out={spec.name: array for spec, array in zip(model.outputs, wanted, strict=True)})
    return results

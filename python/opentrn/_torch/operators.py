"""The rule for custom operators in C."""

from ..operators import _torch  # noqa: F401  It registers the operation.
from ..operators._hlo import TARGET
from .hlo import Value
from .rules import ELEMENTS, Call, rule


@rule("opentrn::gpsimd_operator")
def _call(call: Call, inputs: list[Value], config: str, *_shapes: object) -> list[Value]:
    parts = [(ELEMENTS[result.dtype], tuple(result.shape)) for result in call.result]
    names = {"custom_call_target": TARGET, "backend_config": config}
    return call.graph.emit_tuple("custom-call", parts, *inputs, **names)

"""Records a call of an operation that has a rule. All that depends only on types and sizes is worked out once."""

import functools
import traceback
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ... import _native
from ..lowering import STORED_NUMBERS, missing_rule, refuse_overflow
from ..ports import CARRIERS
from ..rules import overloads
from ..source import UNKNOWN, Line, calling_line
from . import executable, pending, seeds
from .executable import Emitter, Recording
from .layout import Layout, dense, layout_of
from .transfer import upload

# Their numbers are inputs of the graph, so that a learning rate or a position can change with no new NEFF.
_VARYING = {
    *overloads("""
        add.Tensor,Scalar sub.Tensor,Scalar rsub.Tensor,Scalar mul.Tensor,Scalar div.Tensor,Scalar addcmul addcdiv
        lerp.Scalar clamp clamp_min clamp_max fill.Scalar masked_fill.Scalar pow.Scalar eq.Scalar,Tensor
        ne.Scalar,Tensor lt.Scalar,Tensor le.Scalar,Tensor gt.Scalar,Tensor ge.Scalar,Tensor
        remainder.Scalar,Tensor floor_divide
    """)
}
# A zero divisor is an error, which for an input only the chip could find.
_DIVISIONS = {*overloads("remainder.Scalar,Tensor floor_divide")}
# They need only the sizes of their first argument.
_OVERWRITING = {*overloads("fill.Scalar,Tensor uniform normal_functional bernoulli.p,Tensor random.default,from,to")}
# Their indices may be on the CPU.
_INDEXING = {*overloads("index.Tensor _unsafe_index.Tensor index_put _unsafe_index_put")}
# A graph ends after each. The layers of a model then share their NEFFs, and where a cache grows, only attention is
# compiled again.
_ENDS_A_GRAPH = {
    *overloads("""
        mm.default,dtype bmm.default,dtype addmm baddbmm convolution convolution_backward
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    """)
}
# Adam and its kin end with this.
_ENDS_AN_UPDATE = torch.ops.aten.addcdiv.default
# For one operation. Only a program whose sizes keep changing has more.
_MOST_FORMS = 4096
_SEED = dense(torch.uint64, (2,))
_NUMBERS = {float: dense(torch.float32, ()), int: dense(torch.int32, ())}
is_blocking = _native.settings().launch_blocking


@functools.cache
def warn_of_doubles() -> None:
    warnings.warn_explicit("the neuron device computes float64 as float32", UserWarning, *calling_line())


def _is_the_gradient_scalers() -> bool:
    """It takes a reciprocal in float64, and rounds that to float32 at once."""
    return any(frame.f_globals.get("__name__") == "torch.amp.grad_scaler" for frame, _ in traceback.walk_stack(None))


class _Slot:
    """Marks an argument that is a value of the graph."""

    def __init__(self, example: Any) -> None:
        self.example = example


class Form:
    """An operation, with the layouts of its tensors and the values of its fixed arguments."""

    def __init__(self, operation: "Operation", arguments: Sequence[Any]) -> None:
        self.op = operation.op
        self.arguments = arguments
        self.examples = map_aggregate(arguments, lambda each: each.example if isinstance(each, _Slot) else each)
        named = dict(zip(operation.names[operation.positional :], self.examples[operation.positional :], strict=True))
        # PyTorch cannot give the sizes of some forms that have no rule.
        is_refused = missing_rule(self.op, self.examples, None)
        self.result = [] if is_refused else self.op(*self.examples[: operation.positional], **named)
        self.is_supported = not is_refused and not missing_rule(self.op, self.examples, self.result)
        self.is_single = isinstance(self.result, Tensor)
        self.layouts = [_result_layout(each) for each in ([self.result] if self.is_single else self.result)]
        # One object, so that graphs compare by identity.
        self.step = self.emit
        self.is_random = False
        self.has_checks = False
        # The line that first called it at each position in a graph. Finding a line costs more than the rest of a call.
        self.lines: dict[int, Line] = {}

    def try_out(self, operands: Sequence[Layout]) -> None:
        """Applies the rule once, to raise its errors now and to learn what it needs."""
        emitter = Emitter(_native.target(), Recording())
        emitter.recording.lines.append(calling_line())
        self.emit(emitter, *(emitter.graph.parameter(layout.element, layout.shape) for layout in operands))
        self.is_random = emitter.state is not None
        self.has_checks = bool(emitter.checks.outputs())
        if any(layout and layout.dtype in CARRIERS for layout in self.layouts) and not _is_the_gradient_scalers():
            warn_of_doubles()

    def emit(self, emitter: Emitter, *operands: Any) -> Any:
        values = iter(operands)
        arguments = map_aggregate(self.arguments, lambda each: next(values) if isinstance(each, _Slot) else each)
        emitter.state = next(values, None)
        line = emitter.recording.lines[emitter.step]
        emitter.graph.locate(f"{self.op._opname.strip('_')}_{emitter.step}", str(self.op), *line)
        # An eager check runs within its call, whose line is then on the stack.
        emitter.checks.place = str(self.op), line if emitter.recording.is_one else UNKNOWN
        return emitter.apply(self.op, arguments, self.examples, self.result)


def _result_layout(example: Tensor | None) -> Layout | None:
    if example is None:
        return None
    layout = layout_of(example)
    return layout if layout.is_dense else dense(layout.dtype, layout.shape)


class Operation:
    """Calling it gives `NotImplemented` for a form that the rule does not take."""

    def __init__(self, op: Any) -> None:
        self.op = op
        schema = op._schema.arguments
        self.names = [argument.name for argument in schema]
        self.defaults = [(argument.name, argument.default_value) for argument in schema]
        self.positional = sum(not argument.kwarg_only for argument in schema)
        self.varies = op in _VARYING
        self.overwrites = op in _OVERWRITING
        self.stores_numbers = op._opname in STORED_NUMBERS
        self.ends_a_graph = op in _ENDS_A_GRAPH
        self.forms: dict[Hashable, Form] = {}

    def __call__(self, *given: Any, **named: Any) -> Any:
        arguments = [*given]
        for name, default in self.defaults[len(given) :]:
            arguments.append(named.get(name, default))
        # Tensors and numbers, in the order of the arguments, with the layouts that they have in the graph.
        operands: list[Any] = []
        layouts: list[Layout] = []
        noted = [self._note(argument, arguments, operands, layouts) for argument in arguments]
        # The default type is that of a result such as the quotient of two integers.
        key = *noted, torch.get_default_dtype()
        form = self.forms.get(key) or self._new_form(key, arguments, layouts)
        if not form.is_supported:
            return NotImplemented
        if self.stores_numbers and not isinstance(form.result, list):
            refuse_overflow(self.op, arguments, form.result.dtype)
        if pending.graph.is_ended or pending.graph.is_full():
            pending.flush()
        values = self._read(operands, layouts)
        if None in values:
            pending.flush()
            values = self._read(operands, layouts)
        graph = pending.graph
        if form.is_random:
            values.append(graph.input(seeds.draw(), _SEED))
            graph.draws.append(values[-1])
        line = graph.line if graph.is_one else form.lines.get(len(graph.steps))
        if line is None:
            line = form.lines[len(graph.steps)] = calling_line()
        whole = graph.add(form.step, (), *values, line=line)
        results = []
        for position, layout in enumerate(form.layouts):
            value = whole if form.is_single else graph.add(executable.part, (position,), whole, line=line)
            results.append(layout and graph.result(whole, layout, value))
        if not graph.is_one:
            graph.end_operation()
            graph.is_ended = self.ends_a_graph
            if self.op is _ENDS_AN_UPDATE:
                graph.end_update()
            # An error that depends on values is raised by the call that caused it.
            if form.has_checks or is_blocking:
                pending.flush()
        return results[0] if form.is_single else type(form.result)(results)

    def _read(self, operands: list[Any], layouts: list[Layout]) -> list[Any]:
        graph = pending.graph
        values: list[int | None] = [graph.add(executable.blank, (layouts[0],))] if self.overwrites else []
        for n in range(len(values), len(operands)):
            operand = operands[n]
            values.append(graph.number(operand) if type(operand) in _NUMBERS else graph.read(operand, layouts[n]))
        return values

    def _note(self, value: Any, arguments: list[Any], operands: list[Any], layouts: list[Layout]) -> Any:
        """What of an argument decides the form."""
        if isinstance(value, Tensor):
            if value.is_cpu:
                value = self._uploaded(value, arguments)
            elif value.is_conj() or value.is_neg():
                # PyTorch leaves these flags to the kernels of products and solvers.
                value = value.clone()
            operands.append(value)
            layouts.append(layout := layout_of(value))
            return layout
        kind = type(value)
        if value is None:
            return None
        if kind is list:
            return tuple([self._note(each, arguments, operands, layouts) for each in value])
        if self.varies and not pending.graph.is_one and self._is_input(value, arguments):
            operands.append(value)
            layouts.append(_NUMBERS[kind])
            return kind
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return value if kind is int else (kind, repr(value))

    def _is_input(self, value: Any, arguments: list[Any]) -> bool:
        """An `alpha` is nearly always 1, and costs nothing then. fp32 and int32 must hold what is passed in them."""
        if type(value) is float:
            first = arguments[0]
            return (
                not isinstance(first, Tensor)
                or first.is_floating_point()
                or first.is_complex()
                or self.op._opname in ("mul", "div")
            )
        if type(value) is not int or not -(2**31) <= value < 2**31:
            return False
        if self.op in _DIVISIONS:
            return getattr(arguments[0], "is_floating_point", bool)()
        return value != 1 or self.names[-1] not in ("alpha", "value")

    def _uploaded(self, tensor: Tensor, arguments: list[Any]) -> Tensor:
        is_index = self.op in _INDEXING and not any(tensor is each for each in arguments)
        if tensor.ndim and not is_index:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, neuron:0 and cpu! "
                f"(in {self.op})"
            )
        return upload(tensor)

    def _new_form(self, key: tuple[Hashable, ...], arguments: list[Any], layouts: list[Layout]) -> Form:
        def marked(value: Any, noted: Any) -> Any:
            if isinstance(value, list):
                return [*map(marked, value, noted)]
            if isinstance(value, Tensor):
                return _Slot(noted.example)
            return _Slot(value) if noted in (int, float) else value

        form = Form(self, [*map(marked, arguments, key)])
        if form.is_supported:
            form.try_out(layouts)
        if len(self.forms) >= _MOST_FORMS:
            self.forms.clear()
        self.forms[key] = form
        return form

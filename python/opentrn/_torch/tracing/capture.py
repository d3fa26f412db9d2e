"""Records what a function does to its example inputs, as a graph of the operations that have rules.

The function runs once, on real tensors, so Python may look at their values, as under the vendor's tracer. It is told
that it is being compiled, which is what keeps libraries from fitting their work to the examples' values.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from ..._errors import InputError, UnsupportedError
from ..decompositions import decompositions
from ..source import described
from ..translate import obstacle, source_of
from . import nesting, reads


class Capture(NamedTuple):
    module: GraphModule
    """It takes the tensors of `inputs`, and has every other tensor as an attribute."""
    inputs: tuple[Any, ...]
    outputs: Any


@contextlib.contextmanager
def _as_if_compiling() -> Iterator[None]:
    """It also turns off the CPU's own forms of attention and of recurrent layers, which have no rules."""
    with (
        torch.compiler._compile_session_context(),
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def _restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in zip(tensors, saved, strict=True):
            # One that cannot be written, such as an expanded one, has not changed.
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)


def capture(
    function: Callable[..., Any], examples: Any, states: Sequence[Tensor] = (), *, as_written: bool = False
) -> Capture:
    """With `as_written`, the operations are those that the function names, such as `linear`, and not their parts."""
    given = examples if isinstance(examples, tuple) else (examples,)
    # A tensor that is given twice stands for two inputs.
    given = tree_map_only(Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), given)
    inputs = nesting.plain(given, "example_inputs")
    for leaf in nesting.leaves(inputs):
        if not isinstance(leaf, Tensor):
            raise InputError(f"example_inputs holds {leaf!r}, but a trace takes only tensors. Put it in the function")
        if not leaf.is_cpu:
            raise InputError(f"example_inputs must be CPU tensors, but one is on {leaf.device}")
    outputs = None

    def run(*_: Tensor) -> list[Tensor]:
        nonlocal outputs
        with reads.Noting(states):
            outputs = nesting.plain(function(*given), "the result")
        return nesting.tensors(outputs)

    buffers = list(function.buffers()) if isinstance(function, torch.nn.Module) else []
    record = make_fx(run, pre_dispatch=as_written, _error_on_data_dependent_ops=False, record_stack_traces=True)
    with _as_if_compiling(), _restoring([*buffers, *states, *nesting.tensors(inputs)]):
        module = record(*nesting.tensors(inputs))
    reads.warn_and_drop(module, states)
    return Capture(module, inputs, outputs)


def lowered(function: Callable[..., Any], inputs: Sequence[Tensor]) -> GraphModule:
    """Of a function of tensors alone. Nothing is updated in place, and each output is new and in C order."""

    def fresh(tensors: Any) -> list[Tensor]:
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in nesting.tensors(tensors)]

    pure = torch.func.functionalize(lambda *tensors: fresh(function(*fresh(tensors))))
    try:
        with torch.no_grad(), torch.fx.traceback.preserve_node_meta():
            module = make_fx(pure, decompositions(), "fake", _allow_non_fake_inputs=True)(*inputs)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise UnsupportedError(f"not supported in a trace: {error.func}, whose result's size depends on data") from None
    for node in list(module.graph.nodes):
        if str(node.target).startswith(("aten._assert_", "aten.sym_constrain_range")):
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    return module


def with_constants_as_inputs(module: GraphModule, first: Sequence[Tensor]) -> tuple[Callable[..., Any], list[Tensor]]:
    """The function takes the module's inputs, and then the tensors that are returned with it, `first` among them."""
    inputs = module.graph.find_nodes(op="placeholder")
    read = {node: Interpreter(module).fetch_attr(node.target) for node in module.graph.find_nodes(op="get_attr")}
    read = {node: value for node, value in read.items() if isinstance(value, Tensor)}
    constants = {id(tensor): tensor for tensor in (*first, *read.values())}

    def run(*tensors: Tensor) -> Any:
        values = dict(zip(constants, tensors[len(inputs) :], strict=True))
        known = {**dict(zip(inputs, tensors, strict=False)), **{node: values[id(x)] for node, x in read.items()}}
        interpreter = Interpreter(module)
        interpreter.extra_traceback = False
        return interpreter.run(initial_env=known, enable_io_processing=False)

    return run, list(constants.values())


def obstacles(module: GraphModule) -> list[str]:
    """What keeps a lowered graph off the chip."""
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return list(dict.fromkeys(described(what, source_of(node)) for node in calls if (what := obstacle(node))))

"""The back ends `opentrn` and `neuron` of `torch.compile`. The first leaves the CPU's tensors on the CPU."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo import config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from .. import _native
from .._errors import Error, InputError
from .attention import attend
from .decompositions import decompositions, grouped_product
from .device import captured
from .lowering import tensors_in
from .program import Program

_OPTIONS = ("target", "auto_cast", "cpu_fallback")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def backend(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` tunes PyTorch's own compiler, and means nothing here."""
    try:
        return _compile(module, examples, options or {})
    except Error as error:
        if not config.suppress_errors:
            raise
        # Dynamo would take the error as a reason to run on the CPU. What a call raises is out of its reach.
        return functools.partial(_raise, error)


def neuron_backend(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """As the vendor's does, it leaves results on the device, and passes over options that are not its own."""
    results = tensors_in([node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes])
    run = backend(module, examples, {name: value for name, value in (options or {}).items() if name in _OPTIONS})
    return functools.partial(_onto_the_device, run) if any(result.is_cpu for result in results) else run


def _onto_the_device(run: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Views of arguments stay with them. A graph that also has tensors on the device chose the CPU for the others."""
    results = run(*arguments)
    given = tensors_in(arguments)
    if not all(tensor.is_cpu for tensor in tensors_in([given, results])):
        return results
    shared = {tensor.untyped_storage()._cdata for tensor in given if type(tensor) in _PLAIN}
    return tuple(
        each.to("neuron") if type(each) in _PLAIN and each.untyped_storage()._cdata not in shared else each
        for each in results
    )


def _raise(error: Error, *_: Any) -> NoReturn:
    raise error.with_traceback(None)


def _compile(module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    for name in options:
        if name not in _OPTIONS:
            raise InputError(f"{name!r} is not an option of the opentrn back end; it has {', '.join(_OPTIONS)}")
    flags = _native.Flags(options.get("target"), options.get("auto_cast"))
    cpu_fallback = options.get("cpu_fallback", _native.settings().cpu_fallback)
    if not isinstance(cpu_fallback, bool):
        raise InputError(f"cpu_fallback must be True or False, not {cpu_fallback!r}")

    def compiler(name: str) -> Callable[..., Program]:
        return lambda graph, _examples: Program(name, graph, flags, cpu_fallback)

    if repr(flags) == repr(_native.Flags()) and captured.can_take(module):
        torch.neuron.init()
        return captured.Captured(module)
    _substitute(module)
    compilers = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    return aot_autograd(
        **{role: compiler(f"torch_{name}") for role, name in compilers.items()},
        decompositions=decompositions(),
        partition_fn=_partition,
    )(module, examples)


def _attend(*arguments: Any, **named: Any) -> torch.Tensor:
    """Autocast knows the operation that this replaces, and not its parts."""
    kind = (arguments[0] if arguments else named["query"]).device.type
    if not torch.is_autocast_enabled(kind):
        return attend(*arguments, **named)

    def cast(value: Any) -> Any:
        narrows = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(torch.get_autocast_dtype(kind)) if narrows else value

    with torch.autocast(kind, enabled=False):
        return attend(*map(cast, arguments), **{name: cast(value) for name, value in named.items()})


def _substitute(module: GraphModule) -> None:
    """Replaces the calls that AOTAutograd would take apart in a way that the chip does badly or not at all."""
    for inner in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in inner.graph.nodes:
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                node.target = _attend
            elif node.op == "call_function" and str(node.target).startswith("transformers.grouped_mm_fallback"):
                node.target = grouped_product
        inner.recompile()


def _partition(joint: GraphModule, *arguments: Any, **named: Any) -> tuple[GraphModule, GraphModule]:
    """A checkpoint keeps its random numbers, where eager PyTorch would draw them again from a saved state."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(node.users if isinstance(node.meta["val"], tuple) else ())):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *arguments, **named)

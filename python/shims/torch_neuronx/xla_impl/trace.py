"""Compiling a whole function ahead of time, as a TorchScript module. opentrn's side is loaded by the first use."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

_library = torch.library.Library("neuron", "FRAGMENT")


@dataclasses.dataclass(kw_only=True)
class PartitionerConfig:
    """A model that needs no partitioning is traced whole. Any other is not supported."""

    trace_kwargs: Mapping[str, Any] | None = None
    model_support_percentage_threshold: float = 0.5
    min_subgraph_size: int = -1
    max_subgraph_count: int = -1
    ops_to_partition: Collection[str] | None = None
    analyze_parameters: Mapping[str, Any] | None = None


def trace(
    func: Callable[..., Any],
    example_inputs: Any,
    *,
    input_output_aliases: Mapping[torch.Tensor, int] | None = None,
    compiler_workdir: str | os.PathLike[str] | None = None,
    compiler_args: str | Sequence[str] | None = None,
    partitioner_config: PartitionerConfig | None = None,
    inline_weights_to_neff: bool = True,
    cpu_backend: bool = False,
) -> torch.jit.ScriptModule:
    """`cpu_backend` changes nothing, since tracing never needs a chip."""
    from opentrn import UnsupportedError
    from opentrn._torch.tracing import compiling

    if partitioner_config is not None and partitioner_config.ops_to_partition:
        raise UnsupportedError("not supported: ops_to_partition. Trace the parts of the model, or use torch.compile")
    aliases = input_output_aliases or {}
    return compiling.trace(func, example_inputs, aliases, compiler_workdir, compiler_args, inline_weights_to_neff)


def analyze(
    func: Callable[..., Any],
    example_inputs: Any,
    compiler_workdir: str | os.PathLike[str] | None = None,
    additional_ignored_ops: Collection[str] = (),
    max_workers: int = 4,
    is_hf_transformers: bool = False,
    cleanup: bool = False,
) -> dict[str, Any]:
    """It writes no files and starts no workers, so only the operators to ignore matter."""
    import neuronxcc
    from opentrn._torch.tracing import analysis

    from .. import __version__

    versions = {"torch_neuronx_version": __version__, "neuronx_cc_version": neuronxcc.__version__}
    return versions | analysis.analyze(func, example_inputs, additional_ignored_ops)


def dynamic_batch(neuron_script: torch.nn.Module) -> torch.nn.Module:
    from opentrn._torch.tracing import modules

    modules.set_dynamic_batch(neuron_script, True)
    return neuron_script


def replace_weights(neuron_model: torch.nn.Module, weights: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
    from opentrn._torch.tracing import modules

    modules.replace_weights(neuron_model, weights.state_dict() if isinstance(weights, torch.nn.Module) else weights)


def _forward(inputs: list[torch.Tensor], model: torch.Tensor) -> list[torch.Tensor]:
    from opentrn._torch.tracing import execute

    return execute.forward(inputs, model)


def register() -> None:
    # It updates its states, which TorchScript's optimiser must not overlook.
    _library.define("forward_v2(Tensor[] inputs, Tensor model) -> Tensor[]", alias_analysis="CONSERVATIVE")
    _library.impl("forward_v2", _forward, "CompositeExplicitAutograd")
    _library.impl("forward_v2", torch.library.fallthrough_kernel, "Autograd")
    # PyTorch 2.16 hides these two, and scripts for Neuron keep their traced models with them.
    for name in "save", "load":
        vars(torch.jit).setdefault(name, getattr(torch.jit._serialization, name))
    load = torch.jit.load

    @functools.wraps(load)
    def load_the_vendors_too(f: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return load(f, *arguments, **named)
        except RuntimeError as error:
            if "torch.classes.neuron" not in str(error):
                raise
        from opentrn._torch.tracing import vendor

        return load(vendor.converted(f), *arguments, **named)

    torch.jit.load = load_the_vendors_too

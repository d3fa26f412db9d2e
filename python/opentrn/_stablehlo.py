"""From StableHLO to HLO, by way of jaxlib. Programs outside Python run this file alone, as a filter.

Sharded modules go through XLA's own partitioner. jaxlib has no call for that alone, so a private CPU client starts to
compile the module, with every pass but the partitioner's turned off. A hook then takes the result and ends the compile,
before any code is made for the CPU.
"""

import functools
import io
import json
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

# The pipelines for several devices and for one, and the one that starts by calling hooks. The pass that calls them
# cannot be named, because since jaxlib 0.11 its name ends in a count of the process's compiles.
_PASSES = "spmd-partitioner,sharding-removal,HLO passes after scheduling"
_AFTER_SCHEDULING = 1
# A hook sees every compile of the process. This attribute tells ours from those of other threads.
_MARK = "opentrn_partitions"
# Shardy's dialect and GSPMD's calls, which must go even on one device.
_SHARDING_WORDS = (b"sdy", b"SPMD")
_PLAIN_MODULE = b"func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"

_one_at_a_time = threading.Lock()


class Partitioning(NamedTuple):
    """What `crates/pjrt/src/options.rs` reads in a client's options."""

    is_hlo: bool
    replicas: int
    partitions: int
    uses_shardy: bool
    # For all or for each, whether the partitioner chooses its sharding.
    open_parameters: Sequence[bool]
    open_results: Sequence[bool]
    # Whether the module comes from an executable that release 0.1 saved.
    is_first_format: bool


def to_hlo(module: bytes) -> bytes:
    """Takes text, bytecode or a portable artifact. Raises `ImportError` without jaxlib, `ValueError` for bad input."""
    from jaxlib import _jax

    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(module, use_tuple_args=False, return_tuple=False)
    except RuntimeError as error:
        raise ValueError(f"jaxlib cannot turn this StableHLO into HLO: {str(error)[:2000]}") from None
    return computation.as_serialized_hlo_module_proto()


def for_each_device(module: bytes, partitioning: Partitioning) -> bytes:
    """The HLO that each device runs, with the shardings of its parameters and results. Raises as `to_hlo` does."""
    if partitioning.partitions == 1 and not any(word in module for word in _SHARDING_WORDS):
        return to_hlo(module)
    _try_the_hook()
    return _partitioned(module, partitioning)


@functools.cache
def _try_the_hook() -> None:
    """A compile that no hook ends can abort the process, unless its module is as plain as this one."""
    _partitioned(_PLAIN_MODULE, Partitioning(False, 1, 1, False, [], [], False))


def _partitioned(module: bytes, partitioning: Partitioning) -> bytes:
    from jaxlib import _jax, _xla

    taken: list[bytes] = []

    def take(hlo: bytes) -> None:
        if _MARK.encode() in hlo:
            taken.append(hlo)
            raise InterruptedError

    client = _cpu_client(partitioning.replicas * partitioning.partitions)
    with _one_at_a_time:
        _xla.register_xla_transform(_MARK, _AFTER_SCHEDULING, take)
        try:
            stablehlo = _jax.mlir.hlo_to_stablehlo(module) if partitioning.is_hlo else module
            client.compile_and_load(_prepared(stablehlo, partitioning), client.devices(), _options(partitioning))
        except RuntimeError as error:
            if not taken:
                raise ValueError(f"XLA cannot partition this module: {str(error)[:2000]}") from None
        finally:
            _xla.clear_xla_transform(_MARK, _AFTER_SCHEDULING)
    if not taken:
        raise LookupError(f"XLA has no hook among the passes {_PASSES!r}")
    return taken[0]


@functools.cache
def _cpu_client(devices: int) -> Any:
    from jaxlib import _jax

    return _jax.get_tfrt_cpu_client(asynchronous=False, num_devices=devices)


def _prepared(stablehlo: bytes, partitioning: Partitioning) -> bytes:
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib import _jax
    from jaxlib.mlir import ir

    with make_ir_context() as context:
        module = _jax.mlir.deserialize_portable_artifact(stablehlo, context).operation
        attributes = {each.name: each.attr for each in module.attributes.get("mhlo.frontend_attributes", [])}
        module.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({**attributes, _MARK: ir.StringAttr.get("")})
        if not any(partitioning.open_parameters):
            _replicate_plain_parameters(module)
        module.write_bytecode(bytecode := io.BytesIO())
    return bytecode.getvalue()


def _replicate_plain_parameters(module: Any) -> None:
    """Shardy chooses the sharding of a parameter that has none, whatever the options say."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import sdy

    meshes = [op for op in module.regions[0].blocks[0] if isinstance(op, sdy.MeshOp) and sdy.MeshAttr(op.mesh).axes]
    if not meshes:
        return
    main: Any = ir.SymbolTable(module)["main"]
    given = main.attributes.get("arg_attrs", [[]] * len(main.type.inputs))
    parameters = [{each.name: each.attr for each in own} for own in given]
    for attributes, kind in zip(parameters, main.type.inputs, strict=True):
        if isinstance(kind, ir.RankedTensorType) and "sdy.sharding" not in attributes:
            whole = [sdy.DimensionShardingAttr.get([], is_closed=True)] * kind.rank
            attributes["sdy.sharding"] = sdy.TensorShardingAttr.get(meshes[0].sym_name.value, whole)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in parameters])


def _options(partitioning: Partitioning) -> Any:
    import numpy as np
    from jaxlib import _jax

    options = _jax.CompileOptions()
    options.num_replicas = partitioning.replicas
    options.num_partitions = partitioning.partitions
    devices = np.arange(partitioning.replicas * partitioning.partitions)
    options.device_assignment = _jax.DeviceAssignment.create(devices.reshape(partitioning.replicas, -1))
    build = options.executable_build_options
    build.use_spmd_partitioning = True
    build.use_shardy_partitioner = partitioning.uses_shardy
    build.allow_spmd_sharding_propagation_to_parameters = partitioning.open_parameters or [False]
    build.allow_spmd_sharding_propagation_to_output = partitioning.open_results or [False]
    build.debug_options.xla_enable_hlo_passes_only = _PASSES
    return options


if __name__ == "__main__":
    try:
        given = sys.stdin.buffer.read()
        if len(sys.argv) > 1:
            sys.stdout.buffer.write(for_each_device(given, Partitioning(**json.loads(sys.argv[1]))))
        else:
            sys.stdout.buffer.write(to_hlo(given))
    except ValueError as refusal:
        print(refusal)
        sys.exit(2)

"""The shardings of the results of an executable that release 0.1 saved.

JAX saves each result's sharding beside the module, and later joins the devices' blocks by it, unchecked. So
a result whose sharding the module leaves open must get the one that 0.1 chose: that of a constraint on it, or of the
`shard_map` that made it, or of an element-wise operation's first sharded operand. Anything else was replicated.
"""

import io
from typing import Any

from jax._src.interpreters.mlir import make_ir_context
from jaxlib import _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy

_ELEMENTWISE = {
    f"stablehlo.{name}"
    for name in """abs add and atan2 cbrt ceil clamp compare convert cosine count_leading_zeros divide exponential
    exponential_minus_one floor is_finite log log_plus_one logistic maximum minimum multiply negate not or popcnt power
    reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tan tanh xor""".split()
}
_HINTS = {"sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier"}


def with_saved_shardings(stablehlo: bytes) -> bytes:
    """The module, with a closed sharding on each result."""
    with make_ir_context() as context, ir.Location.unknown():
        module = _jax.mlir.deserialize_portable_artifact(stablehlo, context).operation
        meshes = [op for op in module.regions[0].blocks[0] if isinstance(op, sdy.MeshOp) and sdy.MeshAttr(op.mesh).axes]
        if not meshes:
            return stablehlo
        passmanager.PassManager.parse("builtin.module(inline{default-pipeline=''})").run(module)
        symbols = ir.SymbolTable(module)
        main: Any = symbols["main"]
        results = _attributes(main, "res_attrs", len(main.type.results))
        for attributes, kind, made in zip(results, main.type.results, _as_made(main, symbols), strict=True):
            chosen = _closed(attributes["sdy.sharding"], symbols) if "sdy.sharding" in attributes else made
            whole = [sdy.DimensionShardingAttr.get([], is_closed=True)] * kind.rank
            attributes["sdy.sharding"] = chosen or sdy.TensorShardingAttr.get(meshes[0].sym_name.value, whole)
        main.attributes["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in results])
        module.write_bytecode(bytecode := io.BytesIO())
    return bytecode.getvalue()


def _attributes(main: Any, side: str, count: int) -> list[dict[str, Any]]:
    return [{each.name: each.attr for each in own} for own in main.attributes.get(side, [[]] * count)]


def _as_made(main: Any, symbols: Any) -> list[Any]:
    """For each result, the sharding that follows from how it is computed. `None` stands for replicated."""
    block = main.regions[0].blocks[0]
    parameters = zip(block.arguments, _attributes(main, "arg_attrs", len(block.arguments)), strict=True)
    held = {value: _closed(own["sdy.sharding"], symbols) for value, own in parameters if "sdy.sharding" in own}
    hinted = {}
    # A hint stood for its operand, which stayed where it was unless it was a result.
    originals: dict[Any, Any] = {}
    *operations, end = (each.operation for each in block.operations)
    for operation in operations:
        operands = [originals.get(value, value) for value in operation.operands]
        if operation.name in _HINTS:
            originals[operation.result] = operands[0]
            if "sharding" in operation.attributes:
                hinted[operands[0]] = _closed(operation.attributes["sharding"], symbols)
        elif operation.name in _ELEMENTWISE:
            held[operation.result] = next(filter(None, map(held.get, operands)), None)
        elif operation.name == "sdy.manual_computation":
            manual = set(sdy.ManualAxesAttr(operation.attributes["manual_axes"]))
            made = sdy.TensorShardingPerValueAttr(operation.attributes["out_shardings"]).shardings
            for value, sharding in zip(operation.results, made, strict=True):
                held[value] = _closed(sharding, symbols, manual)
    returned = (originals.get(value, value) for value in end.operands)
    return [hinted.get(value, held.get(value)) for value in returned]


def _closed(attribute: Any, symbols: Any, manual: set[str] | None = None) -> Any:
    """`None` if it splits nothing. With `manual`, only those axes count."""
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = sharding.mesh_or_ref
    named = sdy.MeshAttr(symbols[mesh.value].attributes["mesh"] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh)
    splitting = {axis.name for axis in map(sdy.MeshAxisAttr, named.axes) if axis.size > 1}
    if manual is not None:
        splitting &= manual
    axes = [
        [axis for axis in map(sdy.AxisRefAttr, dimension.axes) if axis.name in splitting]
        for dimension in map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    ]
    if not any(axes):
        return None
    return sdy.TensorShardingAttr.get(mesh, [sdy.DimensionShardingAttr.get(own, is_closed=True) for own in axes])

"""From a module on whole arrays to the one program that every device runs on its blocks.

`shard_map` and `pmap` have done the partitioning, so their bodies are written out in place. Around them nothing is
searched for: element-wise work stays on the blocks, anything else sees gathered arrays, and a product of sharded
arrays is refused, because every device would silently compute all of it.
"""

import re
from typing import Any

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, sdy

from .._errors import UnsupportedError
from .tiling import Tiling, gathered, own_block, tiling_of

_ELEMENTWISE = {
    f"stablehlo.{name}"
    for name in """abs add and atan2 cbrt ceil clamp compare convert cosine count_leading_zeros divide exponential
    exponential_minus_one floor is_finite log log_plus_one logistic maximum minimum multiply negate not or popcnt power
    reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tan tanh xor""".split()
}
_PRODUCTS = {"stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution"}
_HINTS = {"sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier"}


def partition(module: ir.Module, devices: int) -> str:
    """Rewrites the module. Returns another, from which JAX reads the shardings; on one device, nothing."""
    operations = module.body.operations
    if devices == 1 and not any(operation.operation.name == "sdy.mesh" for operation in operations):
        return ""
    # A function may be called with several shardings.
    passmanager.PassManager.parse("builtin.module(inline{default-pipeline=''},symbol-dce)").run(module.operation)
    symbols = ir.SymbolTable(module.operation)
    main: Any = symbols["main"]
    given, wanted = (
        [_declared(main, side, n, symbols) for n in range(len(kinds))]
        for side, kinds in (("arg_attrs", main.type.inputs), ("res_attrs", main.type.results))
    )
    block = main.regions[0].blocks[0]
    rewriter = _Rewriter(symbols)
    arguments = [tilings[0] if tilings else None for tilings in given]
    for argument, tiling in zip(block.arguments, arguments, strict=True):
        rewriter.narrow(argument, tiling)
    end = rewriter.block(block)
    results = [
        tilings[0] if tilings else rewriter.hinted.get(value, rewriter.tilings.get(value))
        for value, tilings in zip(end.operands, wanted, strict=True)
    ]
    with ir.InsertionPoint(end):
        values = [rewriter.laid_out(*pair) for pair in zip(end.operands, results, strict=True)]
        func.ReturnOp(values)
    end.erase()
    kind = ir.FunctionType.get([argument.type for argument in block.arguments], [value.type for value in values])
    main.attributes["function_type"] = ir.TypeAttr.get(kind)
    for operation in [*reversed(rewriter.replaced), *(op for op in operations if op.operation.name == "sdy.mesh")]:
        operation.erase()
    return _sharding_module(kind, arguments, results) if devices > 1 else ""


def _declared(main: Any, side: str, position: int, symbols: ir.SymbolTable) -> list[Tiling | None]:
    """Takes the sharding off an argument or a result. The list is empty where the choice is ours."""
    if side not in main.attributes:
        return []
    own = main.attributes[side][position]
    if "mhlo.sharding" in own:
        raise UnsupportedError("not supported: GSPMD's annotations; leave jax_use_shardy_partitioner on")
    declared = [tiling_of(own["sdy.sharding"], symbols)] if "sdy.sharding" in own else []
    if position == len(main.attributes[side]) - 1:
        kept = [{a.name: a.attr for a in each if a.name != "sdy.sharding"} for each in main.attributes[side]]
        main.attributes[side] = ir.ArrayAttr.get([*map(ir.DictAttr.get, kept)])
    return declared


def _sharding_module(kind: ir.FunctionType, arguments: list[Tiling | None], results: list[Tiling | None]) -> str:
    given, made = ([str(tiling or "{replicated}") for tiling in side] for side in (arguments, results))
    output = made[0] if len(made) == 1 else f"{{{', '.join(made)}}}"
    parameters = ", ".join(f"%a{n}: {each}" for n, each in enumerate(kind.inputs))
    types = ", ".join(map(str, kind.results))
    values = ", ".join(f"%r{n}" for n in range(len(results)))
    body = (
        f"{values} = stablehlo.custom_call @neff() : () -> ({types})\nreturn {values} : {types}" if made else "return"
    )
    return f"""module attributes {{
        mhlo.spmd_parameters_shardings = [{", ".join(f'"{each}"' for each in given)}],
        mhlo.spmd_output_sharding = "{output}"
    }} {{ func.func @main({parameters}) -> ({types}) {{ {body} }} }}"""


class _Rewriter:
    def __init__(self, symbols: ir.SymbolTable) -> None:
        self.symbols = symbols
        self.tilings: dict[ir.Value, Tiling] = {}
        # What the user asked for. It is followed only for a result.
        self.hinted: dict[ir.Value, Tiling | None] = {}
        # Whole arrays that were made from sharded ones.
        self.once_sharded: set[ir.Value] = set()
        # Erased last, so that no new value takes the address of one that the tables above know.
        self.replaced: list[Any] = []

    def narrow(self, value: ir.Value, tiling: Tiling | None) -> None:
        if tiling:
            value.set_type(tiling.local(value.type))
            self.tilings[value] = tiling

    def laid_out(self, value: ir.Value, wanted: Tiling | None) -> ir.Value:
        present = self.tilings.get(value)
        if present == wanted:
            return value
        value = gathered(value, present) if present else value
        return own_block(value, wanted) if wanted else value

    def block(self, block: ir.Block) -> Any:
        """Returns the terminator, which is left to the caller."""
        *operations, end = block.operations
        for operation in operations:
            with ir.InsertionPoint(operation), operation.location:
                self._operation(operation.operation)
        return end

    def _operation(self, operation: ir.Operation) -> None:
        if "sdy.sharding" in operation.attributes:
            del operation.attributes["sdy.sharding"]
        if operation.name == "sdy.manual_computation":
            return self._manual(operation)
        if operation.name in _HINTS:
            if "sharding" in operation.attributes:
                self.hinted[operation.operands[0]] = tiling_of(operation.attributes["sharding"], self.symbols)
            return self._replace(operation, [operation.operands[0]])
        if operation.name.startswith("sdy."):
            raise _needs_partitioning(operation)
        tiling = next((self.tilings[value] for value in operation.operands if value in self.tilings), None)
        is_sharded = tiling is not None or any(value in self.once_sharded for value in operation.operands)
        if is_sharded and operation.name in _PRODUCTS:
            raise _needs_partitioning(operation)
        tiling = tiling if operation.name in _ELEMENTWISE else None
        self._convert_operands(operation, tiling)
        for result in operation.results:
            self.narrow(result, tiling)
        self.once_sharded.update(operation.results if is_sharded else ())
        for block in (block for region in operation.regions for block in region.blocks):
            end = self.block(block)
            with ir.InsertionPoint(end):
                self._convert_operands(end.operation, None)

    def _convert_operands(self, operation: ir.Operation, tiling: Tiling | None) -> None:
        for position, value in enumerate(operation.operands):
            if value in self.tilings or (tiling and value.type.shape):
                operation.operands[position] = self.laid_out(value, tiling)

    def _manual(self, operation: ir.Operation) -> None:
        listed: Any = sdy.ManualAxesAttr(operation.attributes["manual_axes"])
        axes = set(listed)
        given, made = (
            [tiling_of(each, self.symbols, axes) for each in sdy.TensorShardingPerValueAttr(side).shardings]
            for side in (operation.attributes["in_shardings"], operation.attributes["out_shardings"])
        )
        body = operation.regions[0].blocks[0]
        inner = _Rewriter(self.symbols)
        end = inner.block(body)
        with ir.InsertionPoint(end):
            inner._convert_operands(end.operation, None)
        self.replaced += inner.replaced
        for argument, value, tiling in zip(body.arguments, operation.operands, given, strict=True):
            argument.replace_all_uses_with(self.laid_out(value, tiling))
        for each in list(body.operations)[:-1]:
            each.move_before(operation)
        # A result needs a value of its own: the same one may be returned with two shardings.
        results = [
            ir.Operation.create("stablehlo.convert", [value.type], [value]).result if tiling else value
            for value, tiling in zip(end.operands, made, strict=True)
        ]
        self.tilings.update((value, tiling) for value, tiling in zip(results, made, strict=True) if tiling)
        self._replace(operation, results)

    def _replace(self, operation: ir.Operation, values: list[ir.Value]) -> None:
        for result, value in zip(operation.results, values, strict=True):
            result.replace_all_uses_with(value)
        self.replaced.append(operation)


def _needs_partitioning(operation: ir.Operation) -> UnsupportedError:
    place = re.search(r'"([^"]+)":(\d+):', str(operation.location))
    return UnsupportedError(
        f"not supported: {operation.name} on an array that is sharded across devices needs automatic partitioning. "
        "Put it inside `jax.shard_map` or `jax.pmap`, or replicate its operands with `jax.device_put`"
        + (f"\n  from {place[1]}:{place[2]}" if place else "")
    )

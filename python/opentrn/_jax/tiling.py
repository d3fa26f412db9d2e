"""Which block of an array each device holds, and the operations that change that."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from .._errors import UnsupportedError


@dataclass(frozen=True)
class Tiling:
    """A replicated array has `None` in place of one."""

    counts: tuple[int, ...]
    """The blocks along each dimension."""
    blocks: tuple[tuple[int, ...], ...]
    """For each device, its block's position."""

    def __str__(self) -> str:
        """As HLO spells a sharding."""
        order = sorted(range(len(self.blocks)), key=self.blocks.__getitem__)
        copies = len(order) // prod(self.counts)
        counts, last = ([*self.counts, copies], " last_tile_dim_replicate") if copies > 1 else (self.counts, "")
        return f"{{devices=[{','.join(map(str, counts))}]{','.join(map(str, order))}{last}}}"

    def local(self, kind: Any) -> ir.RankedTensorType:
        if any(size % count for size, count in zip(kind.shape, self.counts, strict=True)):
            raise UnsupportedError(f"not supported: {kind} does not divide evenly into {list(self.counts)} blocks")
        shape = [size // count for size, count in zip(kind.shape, self.counts, strict=True)]
        return ir.RankedTensorType.get(shape, kind.element_type)


def tiling_of(attribute: ir.Attribute, symbols: ir.SymbolTable, manual: set[str] | None = None) -> Tiling | None:
    """Reads an `sdy.sharding`. With `manual`, only those axes of the mesh count."""
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = sharding.mesh_or_ref
    mesh = sdy.MeshAttr(symbols[mesh.value].attributes["mesh"] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh)
    if sharding.unreduced_axes:
        raise UnsupportedError("not supported: an unreduced sharding; use `psum` inside `shard_map`")
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
    if not sizes:
        return None
    places = np.argsort(mesh.device_ids) if mesh.device_ids else np.arange(prod(sizes.values()))
    coordinates = dict(zip(sizes, np.unravel_index(places, tuple(sizes.values())), strict=True))
    counts = []
    blocks = []
    for dimension in map(sdy.DimensionShardingAttr, sharding.dimension_shardings):
        count = 1
        block = np.zeros_like(places)
        for axis in map(sdy.AxisRefAttr, dimension.axes):
            if axis.sub_axis_info is not None:
                raise UnsupportedError(f"not supported: a sharding along a part of the mesh's axis {axis.name!r}")
            if manual is None or axis.name in manual:
                count = count * sizes[axis.name]
                block = block * sizes[axis.name] + coordinates[axis.name]
        counts.append(count)
        blocks.append(block.tolist())
    return Tiling(tuple(counts), tuple(zip(*blocks, strict=True))) if prod(counts) > 1 else None


def gathered(value: ir.Value, tiling: Tiling) -> ir.Value:
    """The whole array on every device."""
    channel = stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE)
    # Devices that hold the same block are in different groups.
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, block in enumerate(tiling.blocks):
        holders.setdefault(block, []).append(device)
    devices = np.array([holders[block] for block in sorted(holders)]).reshape(*tiling.counts, -1)
    for dimension, count in enumerate(tiling.counts):
        if count > 1:
            ranks: Any = np.moveaxis(devices, dimension, -1).reshape(-1, count).copy()
            groups = ir.DenseIntElementsAttr.get(ranks)
            shape = [size * (count if n == dimension else 1) for n, size in enumerate(value.type.shape)]
            kind = ir.RankedTensorType.get(shape, value.type.element_type)
            value = stablehlo.AllGatherOp(
                [kind], [value], mlir.i64_attr(dimension), groups, channel_handle=channel, use_global_device_ids=True
            ).results[0]
    return value


def own_block(value: ir.Value, tiling: Tiling) -> ir.Value:
    """Each device's part of a whole array."""
    shape = tiling.local(value.type).shape
    source: Any = value.owner
    if getattr(source, "name", None) == "stablehlo.broadcast_in_dim" and not source.operands[0].type.shape:
        return stablehlo.broadcast_in_dim(tiling.local(value.type), source.operands[0], mlir.dense_int_array([]))
    device = stablehlo.partition_id()
    one = mlir.dense_int_array([1])
    starts = []
    for size, count, positions in zip(shape, tiling.counts, zip(*tiling.blocks, strict=True), strict=True):
        start = mlir.ir_constant(np.int32(0))
        if count > 1:
            table = mlir.ir_constant(np.array(positions, np.int32) * np.int32(size))
            start = stablehlo.reshape(start.type, stablehlo.dynamic_slice(table, [device], one))
        starts.append(start)
    return stablehlo.dynamic_slice(value, starts, mlir.dense_int_array(shape))

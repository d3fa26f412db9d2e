"""From the cores' traces to the back end's text, with the inputs and outputs that the cores agree on."""

import json
import warnings
from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import Any

from .. import _portability
from ._arguments import Leaf, transformed
from ._capacity import keep_across_loops, place_psum
from ._dtypes import DType
from ._errors import ConstraintWarning, SpillWarning, error_at
from ._fp8 import wants_legacy_fp8
from ._poison import poison_placed
from ._psum_spills import spill_psum
from ._tensor import NkiTensor
from ._trace import PRIVATE_HBM, SBUF, Barrier, Storage, Trace

_PORT_TYPES = {"tfloat32": "float32r", "float8_e8m0fnu": "uint8"}


@dataclass(frozen=True)
class Result:
    """A returned tensor, as a view of one of the program's inputs or outputs."""

    port: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass
class Program:
    name: str
    texts: list[str] = field(default_factory=list)
    # What the kernel returns, with a `Result` for each tensor.
    returned: Any = None
    # For each argument that the kernel writes, its output.
    updates: dict[str, str] = field(default_factory=dict)
    # Each `device_print`: its text, the values, and the output that counts them.
    prints: list[tuple[str, Result, str]] = field(default_factory=list)
    # How many bytes of each input and output the results hold.
    returned_bytes: Counter[str] = field(default_factory=Counter)
    # Each warning: its text, its class, and the file and line that it is about.
    notices: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)
    # Each portability rule that is broken, and where.
    unportable: list[tuple[str, str, int]] = field(default_factory=list)

    def warn(self, strict: bool) -> None:
        for rule, file, line in self.unportable:
            _portability.report(rule, file, line, strict=strict)
        for notice in self.notices:
            warnings.warn_explicit(*notice)


class Linker:
    def __init__(self, name: str, place: tuple[str, int], leaves: list[Leaf], traces: list[Trace]) -> None:
        self.place = place
        self.traces = traces
        self.inputs = [leaf.name for leaf in leaves]
        self.program = Program(name)
        # By key: the name of each output, and a storage that has its shape.
        self.outputs: dict[Any, tuple[str, Storage]] = {}

    def link(self, returned: list[Any]) -> Program:
        for trace in self.traces:
            if trace.open_loops:
                raise error_at(*self.place, "a loop on the chip was left by `break` or `return`, which it cannot be")
            for name, storage in zip(self.inputs, trace.storages, strict=False):
                storage.key = ("argument", name)
                if storage.written and storage.key not in self.outputs:
                    self.program.updates[name] = self._output(storage, f"{name}.updated")
        self._check_barriers()
        self._check_constants()
        self._collect_warnings()
        results = [self._results(value) for value in returned]
        if any(others != results[0][1] for _, others in results):
            raise error_at(*self.place, "the cores return different tensors")
        self.program.returned = results[0][0]
        for result in set(results[0][1]):
            sizes = (size for size, stride in zip(result.shape, result.strides, strict=True) if stride)
            self.program.returned_bytes[result.port] += prod(sizes) * result.dtype.itemsize
        for trace in self.traces:
            for number, (prefix, log, count) in enumerate(trace.prints):
                name = f"print{trace.core}.{number}"
                log._storage.key = ("print", name)
                count._storage.key = ("count", name)
                label = prefix if trace.cores == 1 else f"{prefix} (core {trace.core})"
                values = self._view(self._output(log._storage, name), log)
                self.program.prints.append((label, values, self._output(count._storage, f"{name}.count")))
        if notices := [notice for trace in self.traces if (notice := spill_psum(trace))]:
            self.program.notices.append((notices[0][0], SpillWarning, *notices[0][1:]))
        shared: dict[Any, int] = {}
        self.program.texts = [self._text(trace, shared) for trace in self.traces]
        return self.program

    def _check_barriers(self) -> None:
        fewest, most = (choose(self.traces, key=lambda trace: len(trace.barriers)) for choose in (min, max))
        if len(fewest.barriers) < len(most.barriers):
            _, operation, file, line = most.origins[most.barriers[len(fewest.barriers)].origin - 1]
            raise error_at(file, line, f"{operation}: core {most.core} would wait for ever, for core {fewest.core}")
        for ours, theirs in zip(self.traces[0].barriers, self.traces[-1].barriers, strict=True):
            if _exchanged(ours) != _exchanged(theirs):
                _, operation, file, line = self.traces[0].origins[ours.origin - 1]
                other = ":".join(map(str, self.traces[-1].origins[theirs.origin - 1][2:]))
                meeting = f"core 0 is at {_exchanged(ours)} when core 1 is at {_exchanged(theirs)} ({other})"
                raise error_at(file, line, f"{operation}: {meeting}; the cores must make the same exchanges in order")

    def _check_constants(self) -> None:
        """The cores' constants are the same one if the same line makes them, for the same time."""
        made: dict[Any, bytes] = {}
        for trace in self.traces:
            for storage in trace.storages:
                if storage.constant is not None:
                    place = trace.origins[storage.origin - 1][1:]
                    if made.setdefault((place, trace.next_number(place)), storage.constant) != storage.constant:
                        trace.advice.setdefault(place, "the cores share a constant, so its data must be the same")

    def _collect_warnings(self) -> None:
        advice = {place: message for trace in self.traces for place, message in trace.advice.items()}
        for (operation, file, line), message in advice.items():
            self.program.notices.append((f"{operation}: {message}", ConstraintWarning, file, line))
        self.program.unportable += dict.fromkeys(breach for trace in self.traces for breach in trace.unportable)
        if len({len(trace.loops) for trace in self.traces}) > 1:
            self.program.unportable.append(("unequal-control-flow", *self.place))

    def _output(self, storage: Storage, name: str) -> str:
        while name in self.inputs:
            name += "_"
        return self.outputs.setdefault(storage.key, (name, storage))[0]

    @staticmethod
    def _view(port: str, tensor: NkiTensor) -> Result:
        return Result(port, tensor.dtype, tensor.shape, tensor.strides, tensor.offset)

    def _results(self, returned: Any) -> tuple[Any, list[Result]]:
        """The cores' tensors at the same place in their results are one output."""
        results: list[Result] = []

        def result(tensor: NkiTensor, _path: str) -> Result:
            storage = tensor._storage
            if storage.on_chip or storage.constant is not None or tensor.is_indirect():
                what = "a constant, or a view with a run-time index" if not storage.on_chip else "a tile on the chip"
                raise error_at(*self.place, f"the kernel returns {what}; copy it to a tensor in nl.shared_hbm")
            if storage.id < len(self.inputs):
                port = self.program.updates.get(self.inputs[storage.id], self.inputs[storage.id])
            elif storage.region is PRIVATE_HBM:
                _, operation, file, line = storage.trace.origins[storage.origin - 1]
                raise error_at(
                    file, line, f"{operation}: the kernel returns this tensor, so it must be in nl.shared_hbm"
                )
            else:
                if storage.key is None or len(storage.key) != 2:
                    storage.key = ("result", len(results))
                port = self._output(storage, f"output{storage.key[1]}")
            results.append(self._view(port, tensor))
            return results[-1]

        return transformed(returned, lambda value: isinstance(value, NkiTensor), result), results

    def _text(self, trace: Trace, shared: dict[Any, int]) -> str:
        unplaced = [storage for storage in trace.storages if storage.address is None]
        place_psum(trace)
        keep_across_loops(trace)
        poison_placed(trace, {storage for storage in unplaced if storage.address is not None})
        count = len(self.inputs)
        # An argument that is written is an output in the statements, and its input is declared after the rest.
        order = sorted(self.inputs, key=lambda name: name in self.program.updates)
        declarations = []
        common = []
        present = set()
        for storage in trace.storages:
            storage.is_port = storage.key in self.outputs or storage.id < count
            if storage.key in self.outputs:
                present.add(storage.key)
                alias = f" {order.index(self.inputs[storage.id])}" if storage.id < count else ""
                declarations.append(_port("output", self.outputs[storage.key][0], storage) + alias)
            elif storage.id < count:
                declarations.append(_port("input", self.inputs[storage.id], storage))
                continue
            else:
                declarations.append(_declaration(storage, shared))
            if storage.key is not None:
                common.append(f"%{storage.id}.u8[{','.join(_all_of(storage.bytes))}];")
        declarations += [
            _port("input", name, trace.storages[self.inputs.index(name)])
            for name in order
            if name in self.program.updates
        ]
        declarations += [_port("output", *output) for key, output in self.outputs.items() if key not in present]
        lines = list(trace.lines)
        for number, _, mailboxes in trace.barriers:
            if mailboxes is None and common:
                lines[number] += f" data={''.join(common)}"
        mode = " legacy_fp8" if wants_legacy_fp8(self.traces, self.place) else ""
        header = [f"kernel {json.dumps(self.program.name)} {trace.target.name}{mode}"]
        header += [f"origin {' '.join(map(json.dumps, origin))}" for origin in trace.origins]
        return "\n".join(
            [*header, *(f"%{n} = {text}" for n, text in enumerate(declarations)), *trace.prologue, *lines, ""]
        )


def _exchanged(barrier: Barrier) -> str:
    box = barrier.mailboxes
    return "a core_barrier" if box is None else f"a {box.name} with {box.shape[1]} elements of {box.dtype}"


def _all_of(size: int) -> list[str]:
    """Loops whose span is `size` bytes."""
    return [str(size)] if size < 2**30 else [f"{size >> 29}:{1 << 29}", str((1 << 29) + size % (1 << 29))]


def _port(role: str, name: str, storage: Storage) -> str:
    dtype = _PORT_TYPES.get(storage.dtype, storage.dtype)
    return f"{role} {json.dumps(name)} {dtype} [{','.join(map(str, storage.shape))}]"


def _declaration(storage: Storage, shared: dict[Any, int]) -> str:
    trace = storage.trace
    if storage.on_chip:
        place = "" if storage.address is None else f" at {storage.address}"
        size = f"{storage.base_partition + storage.partitions} {storage.shift + storage.bytes}"
        return f"{'sbuf' if storage.region is SBUF else 'psum'} {size}{place}"
    if storage.constant is not None:
        return f"constant {storage.constant.hex()}"
    # The back end reuses scratch memory, which would lose what one round of a loop leaves for the next.
    if trace.loops or (trace.cores > 1 and storage.region is not PRIVATE_HBM):
        return f"shared {shared.setdefault(storage.key or (trace.core, storage.id), len(shared))} {storage.bytes}"
    return f"scratch {storage.bytes}"

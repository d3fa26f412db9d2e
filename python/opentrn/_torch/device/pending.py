"""The operations that have been called and have not run yet, as one graph.

A step is a function that writes HLO, its settings, and the numbers of the earlier steps that it reads. Addresses and
changing numbers are inputs of the graph and no part of a step, so the steps identify the NEFF.

Invariants, which make gathering invisible:
- A step that read a storage holds its bytes of that moment. A write gives a storage other bytes, or waits for a flush.
- Each value has its tensor's type, so it is rounded as if it had been stored.
- A flush writes into new arrays, and changes no storage until it has succeeded.
"""

import contextlib
import threading
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ... import _breakdown, _native
from ..._errors import Error
from ..source import UNKNOWN, Line
from . import executable
from .executable import Recording
from .layout import Layout, dense, layout_of
from .memory import Memory, Write, first_byte, memory_of, new_tensor_and_memory

# Views of a pending value at more offsets than this are positions in a loop. They wait for the value to be stored,
# where an offset is an address and needs no graph of its own. Fused projections are cut into up to four.
_MOST_OFFSETS = 4
# This bounds the time to compile a graph, and makes the cost of an execution negligible.
_MOST_STEPS = 512
# A graph's inputs stay alive beside its results. The emulator keeps 96 MiB of freed results for the next, which spares
# their page faults. Beyond this there is room for the four tensors of one update by Adam, however large.
_MOST_BYTES = 64 << 20
_LARGE_INPUTS = 4
# An execution on fewer bytes costs more to start than to do.
_LEAST_BYTES = 1 << 20
# This bounds the time to search a storage's writes.
_MOST_WRITES = 64

lock = threading.RLock()
_offsets: dict[tuple[Layout, Layout], set[int]] = {}


class Pending(Recording):
    def __init__(self, is_one: bool = False) -> None:
        super().__init__(is_one)
        self.written: list[weakref.ref[Memory]] = []
        self.inputs: dict[tuple[int, int, Layout], int] = {}
        # The results of each operation, by its step.
        self.results: dict[int, list[Write]] = {}
        self.input_bytes = 0
        self.largest_input = 0
        # Whether it is to run before another operation is added.
        self.is_ended = False
        # For a graph that is to be run again: the line that is being called, the storage and the bytes of each input
        # that has them, the steps that are random states, and whether the host has looked at any bytes meanwhile.
        self.line = UNKNOWN
        self.origins: dict[int, tuple[int, int, int]] = {}
        self.draws: list[int] = []
        self.was_seen = False
        # Results that nothing reads, but whose checks must run.
        self.kept: list[torch.Tensor] = []
        # The arrays whose identities are in `inputs`, which others could take if they were freed.
        self.held: list[np.ndarray | None] = []

    def is_full(self) -> bool:
        holds_too_much = self.input_bytes > _MOST_BYTES + _LARGE_INPUTS * self.largest_input
        return not self.is_one and (len(self.steps) > _MOST_STEPS or holds_too_much)

    def end_update(self) -> None:
        """After an optimiser's update of a parameter, so that parameters of one shape share their NEFF."""
        self.is_ended |= self.input_bytes >= _LEAST_BYTES and not self.is_one

    def live_writes(self) -> list[tuple[Memory, Write]]:
        memories = dict.fromkeys(reference() for reference in self.written)
        return [(memory, write) for memory in memories if memory is not None for write in memory.writes]

    def dropped(self, live: list[Write]) -> list[Write]:
        """While time is measured, the results that nothing holds or reads. A bare `model(x)` is timed whole."""
        if self.is_one or not (_breakdown.observer or _native.settings().times):
            return []
        dropped: list[Write] = []
        needed = self.needed_for(live)
        for step, results in reversed(self.results.items()):
            if step not in needed:
                dropped += results
                needed |= self.needed_for(results)
        return dropped

    def add(self, emit: Callable[..., Any], settings: tuple[Any, ...], *operands: int, line: Line = UNKNOWN) -> int:
        self.steps.append((emit, settings, operands))
        self.lines.append(line)
        return len(self.steps) - 1

    def end_operation(self) -> None:
        """In a profile, the steps since the last belong to the module and the line that are being called."""
        if (observer := _breakdown.observer) and not self.is_one:
            self.makers.append((len(self.steps), observer.here()))

    def input(self, data: np.ndarray, layout: Layout) -> int:
        self.arrays[len(self.steps)] = data
        return self.add(executable.parameter, (layout,))

    def number(self, value: float) -> int:
        numbers: array[Any] = self.floats if type(value) is float else self.integers
        numbers.append(value)
        return self.add(executable.number, (numbers.typecode, len(numbers) - 1))

    def _stored(self, memory: Memory, start: int, layout: Layout) -> int:
        """`layout` is dense."""
        size = layout.span_bytes
        data = memory.between(start, start + size)
        key = id(memory.data), start, layout
        if (step := self.inputs.get(key)) is None:
            step = self.inputs[key] = self.input(data, layout)
            self.held.append(memory.data)
            self.input_bytes += size
            self.largest_input = max(self.largest_input, size)
            self.origins[step] = id(memory), start, start + size
        return step

    def _holder(self, memory: Memory, start: int, view: Layout) -> Write | None:
        """A dense value that holds all of a view, unless only a flush can make one."""
        size = view.dtype.itemsize
        for write in reversed(memory.writes):
            if write.start < start + view.reach * size and start < write.stop:
                holds = write.start <= start and start + view.span * size <= write.stop
                if holds and write.layout.dtype is view.dtype and _is_usual(write, start, view):
                    return write
                return self._merged(memory, view.dtype)
        window = view if view.is_dense else view.window
        return Write(start, start + view.reach * size, window, self._stored(memory, start, window))

    def _merged(self, memory: Memory, dtype: torch.dtype) -> Write | None:
        """The whole storage with its writes in place. That fixes their offsets, so only a compiled graph does it."""
        if (
            not self.is_one
            or memory.size % dtype.itemsize
            or any(each.layout.dtype is not dtype for each in memory.writes)
        ):
            return None
        stop = max(memory.size, *(write.stop for write in memory.writes))
        flat = dense(dtype, (stop // dtype.itemsize,))
        value = self._stored(memory, 0, flat)
        for write in memory.writes:
            value = self.add(executable.update, (flat, write.layout, write.start // dtype.itemsize), value, write.value)
        memory.writes = [Write(0, stop, flat, value)]
        return memory.writes[0]

    def read(self, tensor: torch.Tensor, view: Layout) -> int | None:
        if not view.count:
            return self.add(executable.blank, (view,))
        memory = memory_of(tensor)
        start = first_byte(tensor, view, memory)
        # Nearly every operand is one of these two: stored, or all of the last result that its storage was given.
        if not memory.writes:
            if view.is_dense:
                return self._stored(memory, start, view)
        elif (last := memory.writes[-1]).layout is view and last.start == start:
            return last.value
        if (holder := self._holder(memory, start, view)) is None:
            return None
        if holder.layout is view:
            return holder.value
        offset = (start - holder.start) // view.dtype.itemsize
        return self.add(executable.view, (holder.layout, view, offset), holder.value)

    def result(self, step: int, layout: Layout, value: int) -> torch.Tensor:
        """A new tensor with this value, of the operation at `step`. `layout` is dense."""
        tensor, memory = new_tensor_and_memory(layout)
        if layout.count:
            memory.writes.append(write := Write(0, layout.span_bytes, layout, value))
            self.results.setdefault(step, []).append(write)
            self.written.append(weakref.ref(memory))
        return tensor

    def write(self, tensor: torch.Tensor, view: Layout, value: int) -> bool:
        """Returns false, having done nothing, if it has to follow a flush."""
        if not view.count:
            return True
        memory = memory_of(tensor)
        start = first_byte(tensor, view, memory)
        if view.is_dense:
            write = Write(start, start + view.count * view.dtype.itemsize, view, value)
        else:
            holder = self._holder(memory, start, view)
            if holder is not None and _is_overwritten(holder, memory.writes):
                holder = self._merged(memory, view.dtype)
            if holder is None:
                return False
            offset = (start - holder.start) // view.dtype.itemsize
            updated = self.add(executable.update, (holder.layout, view, offset), holder.value, value)
            write = holder._replace(value=updated)
        if memory.writes:
            memory.writes = [old for old in memory.writes if old.start < write.start or old.stop > write.stop]
        else:
            self.written.append(weakref.ref(memory))
        memory.writes.append(write)
        return True


def _is_usual(write: Write, start: int, view: Layout) -> bool:
    if start == write.start or graph.is_one:
        return True
    seen = _offsets.setdefault((write.layout, view), set())
    if len(seen) < _MOST_OFFSETS:
        seen.add(start - write.start)
    return start - write.start in seen


def _is_overwritten(holder: Write, writes: list[Write]) -> bool:
    later = writes[writes.index(holder) + 1 :] if holder in writes else []
    return any(write.start < holder.stop and holder.start < write.stop for write in later)


graph = Pending()


def read_all(tensors: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> list[Any]:
    """Their values in `graph`, which may be a new one by then."""
    values = [*map(graph.read, tensors, layouts)]
    if None in values:
        flush()
        values = [*map(graph.read, tensors, layouts)]
    return values


def assign(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Converts and broadcasts, as `copy_` does."""
    view = layout_of(destination)
    layout = layout_of(source)
    if graph.is_full() or (len(memory_of(destination).writes) >= _MOST_WRITES and not graph.is_one):
        flush()
    while True:
        [value] = read_all([source], [layout])
        if layout.dtype is not view.dtype or layout.shape != view.shape:
            value = graph.add(executable.converted, (view,), value)
        if graph.write(destination, view, value):
            graph.end_operation()
            return
        flush()


def flush() -> None:
    """Runs what is pending, and raises the error that its last operation found, if any."""
    global graph
    with lock:
        if not graph.steps:
            return
        writes = graph.live_writes()
        outcomes: Sequence[np.ndarray | Exception]
        live = [write for _, write in writes]
        try:
            outcomes, error = executable.run(graph, live + graph.dropped(live))
            outcomes = outcomes[: len(live)]
        except Exception as failure:
            may_part = len(writes) > 1 and not graph.is_one
            outcomes = [_alone(write) if may_part else failure for write in live]
            error = next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None)
        # A compiled graph that fails updates nothing.
        is_void = graph.is_one and error is not None
        graph = Pending(graph.is_one)
        for (memory, write), outcome in zip(writes, outcomes, strict=True):
            memory.writes = []
            if is_void:
                continue
            if isinstance(outcome, Exception):
                memory.failure = (type(outcome) if isinstance(outcome, Error) else RuntimeError)(str(outcome))
            else:
                memory.store(write.start, outcome)
        if error is not None:
            raise error


@contextlib.contextmanager
def as_one_graph() -> Iterator[Pending]:
    """What is called meanwhile runs at the end, unless a value is needed sooner. Its checks wait as well."""
    global graph
    flush()
    graph = Pending(is_one=True)
    try:
        yield graph
    finally:
        try:
            flush()
        finally:
            graph.is_one = False


def _alone(write: Write) -> np.ndarray | Exception:
    """So that an operation which cannot run takes only its own results with it."""
    try:
        [data], error = executable.run(graph, [write])
    except Exception as failure:
        return failure
    return error or data

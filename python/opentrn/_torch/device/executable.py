"""Turns recorded steps into a NEFF, once for each structure, and runs it on the bytes of storages."""

import bisect
import functools
import json
import os
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from ... import _breakdown, _graphs, _native, _reports
from ..._breakdown import Place
from ..._model import Model, _settings
from ..._tensors import as_bytes, new_output
from .. import on_chip
from ..checks import Checks
from ..hlo import Value
from ..lowering import OUR_OWN_FORMS, Lowering
from ..ports import CARRIERS, narrowed, widened
from ..source import Line
from .layout import Layout, put, take
from .memory import Write

Step = tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]

# The other rules are about forms of HLO. The vendor's device gives such an operation another form, or to the CPU.
_CHECKED = {"e4m3fn", "wide-constant", "wide-shift", "hbm"}
_UNCHECKED: set[Any] = {rule for rule, _, _ in _native.portability_rules()} - _CHECKED
# That stands for the compiler's note about float64, of which the device warns once and at the user's line.
_UNCHECKED.add(None)
# A training step of a large model has a few hundred. Those that are dropped are still in the compile cache.
_MOST_LOADED = 1024
# From this many bytes, the C library may give new pages for each result. A graph writes every byte of its results.
_LEAST_REUSED = 128 << 10


class Recording:
    def __init__(self, is_one: bool = False) -> None:
        # Whether it is a graph of `torch.compile`, which is not to be cut.
        self.is_one = is_one
        self.steps: list[Step] = []
        self.lines: list[Line] = []
        # The bytes of each `parameter` step.
        self.arrays: dict[int, np.ndarray] = {}
        self.floats = array("f")
        self.integers = array("i")
        # For a profile: each operation's place or node, after the count of the steps that end with its own.
        self.makers: list[tuple[int, Place | Node]] = []

    def needed_for(self, writes: Sequence[Write]) -> set[int]:
        """The steps that these values depend on."""
        needed = {write.value for write in writes}
        for position in reversed(range(len(self.steps))):
            if position in needed:
                needed.update(self.steps[position][2])
        return needed

    def maker_of(self, name: str) -> Place | Node | None:
        """Of an HLO instruction, whose name ends in the number of its step."""
        step = name.rpartition("_")[2]
        if not step.isdigit():
            return None
        position = bisect.bisect_right(self.makers, int(step), key=lambda pair: pair[0])
        return self.makers[position][1] if position < len(self.makers) else None


class Emitter(Lowering):
    """What a step's function is given."""

    def __init__(self, target: str, recording: Recording) -> None:
        super().__init__(target)
        self.recording = recording
        self.step = 0
        # For each parameter, its step and type, or the type code of the numbers that it packs.
        self.sources: list[tuple[int | str, torch.dtype | None]] = []
        self.numbers: dict[str, Value] = {}


def parameter(emitter: Emitter, layout: Layout) -> Value:
    emitter.sources.append((emitter.step, layout.dtype))
    return emitter.graph.parameter(layout.element, [layout.shape[n] for n in layout.order]).scattered_to(layout.order)


def number(emitter: Emitter, code: str, position: int) -> Value:
    if code not in emitter.numbers:
        count = len(emitter.recording.floats if code == "f" else emitter.recording.integers)
        emitter.numbers[code] = emitter.graph.parameter("f32" if code == "f" else "s32", [count])
        emitter.sources.append((code, None))
    return emitter.numbers[code].slice(0, range(position, position + 1)).reshape(())


def blank(emitter: Emitter, layout: Layout) -> Value:
    return emitter.graph.full(0, layout.element, layout.shape)


def view(_emitter: Emitter, source: Layout, layout: Layout, offset: int, x: Value) -> Value:
    return take(x, source, layout, offset)


def update(_emitter: Emitter, source: Layout, layout: Layout, offset: int, x: Value, new: Value) -> Value:
    return put(x, new, source, layout, offset)


def converted(_emitter: Emitter, layout: Layout, x: Value) -> Value:
    return x.to(layout.element).expand(layout.shape)


def part(_emitter: Emitter, position: int, values: list[Value]) -> Value:
    return values[position]


class _Executable(NamedTuple):
    model: Model
    sources: list[tuple[int | str, torch.dtype | None]]
    checks: Checks


@functools.lru_cache(_MOST_LOADED)
def _slot(_key: Hashable) -> list[_Executable]:
    """Empty, until the graph has been compiled."""
    return []


def _compile(recording: Recording, writes: Sequence[Write], flags: _native.Flags) -> _Executable:
    emitter = Emitter(flags.target, recording)
    values: dict[int, Any] = {}
    for position in sorted(recording.needed_for(writes)):
        emit, settings, operands = recording.steps[position]
        emitter.step = position
        emitter.graph.prefix = f"{emit.__name__}_{position}"
        values[position] = emit(emitter, *settings, *(values[operand] for operand in operands))
    results = [values[write.value].transpose(write.layout.order) for write in writes]
    name, unchecked = ("torch_inference", OUR_OWN_FORMS) if recording.is_one else ("torch_eager", _UNCHECKED)
    text = emitter.graph.text(name, [*results, *emitter.checks.outputs()])
    _, model = _graphs.compile_graph(name, os.fsencode(text), flags, unchecked=unchecked)
    return _Executable(model, emitter.sources, emitter.checks.finished())


def run(recording: Recording, writes: Sequence[Write]) -> tuple[list[np.ndarray], Exception | None]:
    """The bytes of each write, and the error that a check found."""
    if not writes:
        return [], None
    flags = _native.Flags()
    lines = tuple(recording.lines) if recording.is_one else None
    key = repr(flags), tuple(recording.steps), tuple([write[2:] for write in writes]), lines
    if not (slot := _slot(key)):
        slot.append(_compile(recording, writes, flags))
    model, sources, checks = slot[0]
    inputs = [_input(recording, *source) for source in sources]
    sizes = [(write.stop - write.start) >> (write.layout.dtype in CARRIERS) for write in writes]
    outputs = [
        np.empty(size, np.uint8) if size < _LEAST_REUSED else as_bytes(new_output(model._native, n, model.outputs[n]))
        for n, size in enumerate(sizes)
    ]
    verdicts = [np.empty(4 * len(checks), np.uint8)] if checks else []
    execution = model._native.execute(inputs, outputs + verdicts, _settings(None, False, None, None, None))
    on_chip.note_run()
    if observer := _breakdown.observer:
        nodes = (maker for _, maker in recording.makers if isinstance(maker, Node))
        observer.divide(model, inputs, recording.maker_of, nodes)
    if _reports.are_wanted():
        _reports.record(json.loads(model._native.report(execution)))
    for position, write in enumerate(writes):
        if write.layout.dtype in CARRIERS:
            outputs[position] = widened(outputs[position])
    return outputs, checks.first_error(verdicts[0].view(np.float32).tolist()) if checks else None


def _input(recording: Recording, source: int | str, dtype: torch.dtype | None) -> np.ndarray:
    if isinstance(source, str):
        return np.frombuffer(recording.floats if source == "f" else recording.integers, np.uint8).copy()
    data = recording.arrays[source]
    return narrowed(data) if dtype in CARRIERS else data

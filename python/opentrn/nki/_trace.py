"""The active trace. Its statements and tensors are native; what refers to Python's own objects is kept here."""

from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from typing import Any, Self

from . import _core
from ._errors import fail
from ._target import Target, chosen_target


class MemoryRegion(Enum):
    """Where a tensor lives."""

    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"
    # A tensor that is made here is private. Kernels also write `x.buffer == nl.hbm` of an argument, which is shared.
    hbm = "hbm"

    def __eq__(self, other: object) -> bool:
        if type(other) is not MemoryRegion:
            return NotImplemented
        names = (self._value_, other._value_)
        return self is other or ("hbm" in names and all(name.endswith("hbm") for name in names))

    def __hash__(self) -> int:
        return hash("hbm" if self._value_.endswith("hbm") else self._value_)


SBUF, PSUM, PRIVATE_HBM, SHARED_HBM, _ = MemoryRegion


def as_region(buffer: Any) -> MemoryRegion:
    name = "private_hbm" if buffer is MemoryRegion.hbm or buffer == "hbm" else buffer
    if name not in list(MemoryRegion.__members__):
        fail(f"`buffer` must be nl.sbuf, nl.psum, nl.hbm, nl.private_hbm or nl.shared_hbm, not {buffer!r}")
    return MemoryRegion(name)


class Trace(_core.Trace):
    """One core's run through a kernel. `place` is the file and line of the kernel's definition."""

    def __new__(cls, name: str, target: Target, core: int, grid: tuple[int, ...], place: tuple[str, int]) -> Self:
        return super().__new__(cls, name, target.name, *place)

    def __init__(self, name: str, target: Target, core: int, grid: tuple[int, ...], place: tuple[str, int]) -> None:
        self.target = target
        self.core = core
        self.grid = grid
        self.cores = grid[0] if grid else 1
        # The open `while register:` loops, each with its frame and line, its condition and its function's variables.
        self.bare_loops: list[tuple[tuple[int, int], Any, Any]] = []
        # Each `device_print`: its text, its log, and the count of the log's entries.
        self.prints: list[tuple[str, _core.NkiTensor, _core.NkiTensor]] = []
        # By their ids: what the kernel's data classes were made with.
        self.fields: dict[int, Any] = {}
        # The labels of the open profiler regions.
        self.regions: list[str] = []
        self.has_collectives = False
        # The variable collective that waits for its trigger: its instruction, whether it gathers, and what starts it.
        self.prepared: tuple[Any, bool, Callable[[], None]] | None = None
        # The outermost kernel's `compile_config` and `specialization_config`, where it has them.
        self.configs: dict[str, Any] = {}

    @property
    def is_in_a_loop(self) -> bool:
        """Or in a branch: what is traced there may run any number of times."""
        return self.loop_start is not None

    def refuse_unfinished(self) -> None:
        """Call it as the kernel returns."""
        if self.regions:
            fail(f"the profiler region {self.regions[-1]!r} is never closed")
        if self.prepared is not None:
            fail("a collective is prepared and never triggered")


active: ContextVar[Trace | None] = ContextVar("nki_trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        fail("it can be used only inside a kernel; decorate the function with @nki.jit")
    return trace


def target() -> Target:
    trace = active.get()
    return chosen_target() if trace is None else trace.target


def needs_generation(generation: int, what: str = "it") -> None:
    chip = target()
    if chip.generation < generation:
        fail(f"{what} needs trn{generation - 1} or later, but the target is {chip.name}")

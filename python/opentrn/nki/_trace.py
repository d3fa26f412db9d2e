"""The record of one core's run through a kernel: its memory, and its statements in the back end's text form."""

from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple

from ._dtypes import DType, float8_e4m3fn
from ._errors import caller, fail
from ._target import Target, chosen_target

MAX_STATEMENTS = 5_000_000


class MemoryRegion(Enum):
    """Where a tensor lives."""

    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


SBUF, PSUM, PRIVATE_HBM, SHARED_HBM = MemoryRegion


class Storage:
    """The memory behind a tensor and its views: one buffer of the IR."""

    written = False
    # Whether it is an input or an output of the program.
    is_port = False
    # A fixed place: the buffer's address, and where in the buffer the tensor starts.
    address: int | None = None
    base_partition = 0
    shift = 0
    constant: bytes | None = None
    # Equal in the storages that two cores share.
    key: tuple[Any, ...] | None = None
    # The state of matmul accumulation in each PSUM bank.
    banks: dict[int, Any] | None = None

    def __init__(self, trace: "Trace", region: MemoryRegion, shape: tuple[int, ...], dtype: DType, name: str) -> None:
        self.trace = trace
        self.region = region
        self.shape = shape
        self.dtype = dtype
        self.name = name
        self.on_chip = region is SBUF or region is PSUM
        self.partitions = shape[0] if self.on_chip else 1
        self.bytes = dtype.itemsize
        for size in shape[self.on_chip :]:
            self.bytes *= size
        self.id = len(trace.storages)
        self.born = len(trace.lines)
        self.origin = trace.origin()
        trace.storages.append(self)
        if dtype is float8_e4m3fn and trace.target.generation < 4:
            trace.unportable["kernel-e4m3fn", *trace.origins[self.origin - 1][2:]] = None


class Barrier(NamedTuple):
    statement: int
    origin: int
    mailboxes: Storage | None
    """What a `sendrecv` goes through. With none, the barrier orders all shared memory."""


class Trace:
    def __init__(self, target: Target, core: int, grid: tuple[int, ...], place: tuple[str, int]) -> None:
        self.target = target
        self.core = core
        self.grid = grid
        self.cores = grid[0] if grid else 1
        self.storages: list[Storage] = []
        self.lines: list[str] = []
        # Statements that run before all others.
        self.prologue: list[str] = []
        # An HLO name, which a kernel lacks, then operation, file and line. The IR numbers them from 1.
        self.origins: list[tuple[str, str, str, int]] = [("", "kernel", *place)]
        self._origin_ids: dict[tuple[int, int, str], int] = {}
        self._codes: list[Any] = []
        # Copies out of staging tiles, due after the next statement.
        self.pending: list[Any] = []
        # For the top level and each open loop: the tiles made there that later statements may use again.
        self.scopes: list[dict[Any, Any]] = [{}]
        # The statement numbers at which the open loops start, and the ranges of the closed ones.
        self.open_loops: list[int] = []
        self.loops: list[tuple[int, int]] = []
        # The open `while register:` loops, each with its source line, its condition and its function's variables.
        self.bare_loops: list[tuple[tuple[int, int], Any, Any]] = []
        self.barriers: list[Barrier] = []
        self.counts: dict[Any, int] = {}
        self.prints: list[Any] = []
        self.in_order = False
        # By their ids: what the kernel's data classes were made with.
        self.fields: dict[int, Any] = {}
        # The one of the two e4m3 types that the kernel computes with.
        self.e4m3: DType | None = None
        # Each broken rule that is only a warning, by its operation, file and line.
        self.advice: dict[tuple[str, str, int], str] = {}
        # Each portability rule that is broken, with the file and line.
        self.unportable: dict[tuple[str, str, int], None] = {}

    def origin(self) -> int:
        # What is made before or after the function runs is the kernel's own, wherever it was called from.
        if active.get() is not self:
            return 1
        frame, operation = caller()
        code = frame.f_code
        key = (id(code), frame.f_lasti, operation)
        known = self._origin_ids.get(key)
        if known is None:
            # Holding the code keeps its id from being used again.
            self._codes.append(code)
            self.origins.append(("", operation.strip("_"), code.co_filename, frame.f_lineno))
            known = self._origin_ids[key] = len(self.origins)
        return known

    def emit(self, statement: str) -> None:
        self.lines.append(f"{statement} origin={self.origin()}")
        if len(self.lines) > MAX_STATEMENTS:
            fail(f"the kernel has more than {MAX_STATEMENTS} instructions; use nl.fori_loop for its outer loop")
        if self.pending:
            due = self.pending
            self.pending = []
            for copy_out in due:
                copy_out()

    def next_number(self, kind: Any) -> int:
        self.counts[kind] = self.counts.get(kind, -1) + 1
        return self.counts[kind]

    def remembered(self, key: Any) -> Any:
        return next((scope[key] for scope in self.scopes if key in scope), None)


active: ContextVar[Trace | None] = ContextVar("nki_trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        fail("it can be used only inside a kernel; decorate the function with @nki.jit")
    return trace


def emit(statement: str) -> None:
    current().emit(statement)


def advise(message: str) -> None:
    """Notes a broken rule, of which there will be one warning for each line of the kernel."""
    if (trace := active.get()) is not None:
        origin = trace.origin()
        trace.advice.setdefault(trace.origins[origin - 1][1:], message)


def not_portable(rule: str) -> None:
    """Notes that the kernel's present line breaks a rule of `docs/portability.md`."""
    if (trace := active.get()) is not None:
        trace.unportable[rule, *trace.origins[trace.origin() - 1][2:]] = None


def target() -> Target:
    trace = active.get()
    return chosen_target() if trace is None else trace.target


def needs_generation(generation: int, what: str = "it") -> None:
    chip = target()
    if chip.generation < generation:
        fail(f"{what} needs trn{generation - 1} or later, but the target is {chip.name}")

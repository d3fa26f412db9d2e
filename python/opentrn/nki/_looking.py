"""The values of tensors while a kernel is traced under `nki.simulate`.

A traced tensor holds no values. So a look compiles a copy of the trace so far, with the tensor as an output, and runs
that on the call's arguments. The kernel's own trace, its NEFF, the caches and the random numbers that it will draw all
stay as they were. Nothing runs until someone looks.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._model import Model, _settings, load
from .._ranks import current_rank, on_ranks
from .._tensors import as_bytes, new_output
from . import _core
from ._arguments import Leaf, to_numpy
from ._core import NkiTensor
from ._sharing import same_tensors
from ._trace import Trace, active


class Job(NamedTuple):
    """The tensors of every rank, and the rank that is being traced."""

    leaves: Sequence[list[Leaf]]
    rank: int


@dataclass
class Simulation:
    """One call of a kernel."""

    job: Job | None = None
    traces: list[Trace] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    owners: dict[str, str] = field(default_factory=dict)
    # A trace that has shown values must run again for other arguments.
    has_looked: bool = False

    def follow(self, traces: list[Trace], leaves: list[Leaf], owners: dict[str, str]) -> None:
        """Call it before the cores are traced."""
        self.traces = traces
        self.leaves = leaves
        self.owners = owners


simulation: ContextVar[Simulation | None] = ContextVar("nki_simulation", default=None)


@contextmanager
def simulating(job: Job | None = None) -> Iterator[None]:
    """Kernels that are traced meanwhile show their values."""
    token = simulation.set(Simulation(job))
    try:
        yield
    finally:
        simulation.reset(token)


def is_debugged() -> bool:
    """Whether a debugger may have a breakpoint in a kernel, which must then be traced on every call."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))


def can_look() -> bool:
    own = simulation.get()
    return own is not None and active.get() in own.traces


class NoValues(Exception):
    """Says why there are none to show."""


def look(views: Sequence[NkiTensor]) -> tuple[list[np.ndarray], list[str]]:
    """What each view holds at this point of the kernel, and what must be said beside that."""
    own = simulation.get()
    trace = active.get()
    assert own is not None
    assert trace is not None
    own.has_looked = True
    job = own.job if trace.cores == 1 else None
    try:
        linked, remarks = _core.look(trace, views, own.traces[0] if trace.core else None, job is not None)
    except ValueError as why:
        raise NoValues(f"not known here, since {why}") from None
    if not own.owners and same_tensors(own.leaves, dict(linked.updates)):
        raise NoValues("not known until the kernel is traced again, with the arguments that share memory as one")
    model = load(linked.compile(poison=True)[0])
    if job is None:
        ports = _preview(model, own.leaves, is_alone=True)
    else:
        ports = on_ranks(len(job.leaves), lambda rank: _preview(model, job.leaves[rank], is_alone=False))[job.rank]
    arrays = []
    for view, (log, count) in zip(views, linked.prints[-1], strict=True):
        if ports[count].item() != 1:
            raise NoValues(", ".join(["the run does not come here", *remarks]))
        arrays.append(as_bytes(ports[log]).view(view.dtype._host).reshape(view.shape))
    return arrays, remarks


def _preview(model: Model, leaves: list[Leaf], is_alone: bool) -> dict[str, np.ndarray]:
    """Unchecked, since a tensor may be looked at before it is written. Other ranks of the caller's never hear of it."""
    given = {leaf.name: as_bytes(to_numpy(leaf)) for leaf in leaves}
    outputs = {spec.name: new_output(model._native, n, spec) for n, spec in enumerate(model.outputs)}
    settings = _settings(None, False, False, None, None)
    settings.update(is_preview=True, rank=None if is_alone else current_rank.get(), new_outputs=[True] * len(outputs))
    model._native.execute([given[spec.name] for spec in model.inputs], [*map(as_bytes, outputs.values())], settings)
    return outputs

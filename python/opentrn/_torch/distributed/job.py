"""This process's rank, and its groups.

All groups share the connections of the default one, so a deadlock through several groups is seen too.
"""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import Store

from ... import _linux, _native
from ..._ranks import current_rank
from ..source import calling_line
from .gloo import Carrier


class Job:
    def __init__(self, store: Store, index: int, count: int, timeout: timedelta) -> None:
        self.count = count
        self.carrier = Carrier(store, index, count, timeout)
        self.rank = _native.Rank.gloo(index, count, timeout, self.carrier.post)
        self.carrier.start(self.rank.deliver)
        self._process = os.getpid()
        # The ranks of a host share its CPUs, as `torchrun` arranges for PyTorch's own threads.
        share = _linux.usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        os.environ.setdefault("OPENTRN_THREADS", str(max(share, 1)))
        atexit.register(self.leave)

    def leave(self) -> None:
        atexit.unregister(self.leave)
        # A forked child has none of the threads.
        if os.getpid() != self._process:
            return
        if (error := getattr(sys, "last_value", None)) is not None and not hasattr(sys, "ps1"):
            self.rank.fail(f"{type(error).__name__}: {error}")
        self.carrier.close()


class Group(NamedTuple):
    job: Job
    name: str
    ranks: tuple[int, ...]
    """As the job numbers them."""
    position: int

    def agree(self, what: str) -> None:
        """Waits for the group, and fails the job unless all of it has come for the same thing."""
        file, line = calling_line()
        self.job.rank.agree(self.ranks, f"{what} in group {self.name!r}", f"{file}:{line}" if file else "")


_groups: dict[str, Group] = {}
_world: Job | None = None


def _takes_the_device(group: Any) -> bool:
    return torch.device("neuron") in group._device_types


def join(options: Any) -> None:
    """Makes the group that PyTorch's `_DistributedBackendOptions` describe."""
    global _world
    ranks = tuple(options.global_ranks_in_group)
    # PyTorch does not say when it destroys a group, so the world may be one that another back end has replaced.
    if not ranks or (_world is not None and not _takes_the_device(torch.distributed.group.WORLD)):
        leave()
    job = _world
    if job is None:
        # A group of the back end under a default group of another is a job of its own.
        job = Job(options.store, options.group_rank, options.group_size, options.timeout)
        if not ranks:
            _world = job
            # The collectives of NKI kernels and of loaded NEFFs are this rank's too.
            current_rank.set(job.rank)
        ranks = tuple(range(options.group_size))
    _groups[options.group_id] = Group(job, options.group_id, ranks, options.group_rank)


def leave() -> None:
    """For when the default group is replaced."""
    global _world
    for job in dict.fromkeys(group.job for group in _groups.values()):
        job.leave()
    _groups.clear()
    if _world is not None:
        current_rank.set(None)
    _world = None


def drain() -> None:
    for job in {group.job for group in _groups.values()}:
        job.carrier.drain()


def group_of(boxed: torch.ScriptObject) -> Group:
    group = torch.distributed.ProcessGroup.unbox(boxed)
    if not _takes_the_device(group):
        raise RuntimeError("this process group takes no tensors of the neuron device: give it the back end 'neuron'")
    return _groups[group.group_name]

"""The collectives of NKI kernels in a default group of another back end, such as Gloo, as in the vendor's simulator."""

import functools
from typing import Any

import torch.distributed as dist

from ... import _native
from .job import Job


def rank() -> _native.Rank:
    """This process's. The first call in each default group waits for all of its ranks."""
    return _job_of(dist.group.WORLD).rank


@functools.cache
def _job_of(world: Any) -> Job:
    store = dist.PrefixStore("opentrn kernels", world.get_group_store())
    return Job(store, world.rank(), world.size(), dist.constants.default_pg_timeout)

"""Sends and receives between two ranks.

The chip pairs them by order alone, and PyTorch by group and tag too. So a label goes ahead of each message, and one
that comes before its receive is kept. A send never waits, and a receive happens when it is waited for, so two ranks may
both post theirs first.
"""

import struct
import zlib
from collections import defaultdict, deque
from datetime import timedelta

import torch
from torch import Tensor

from ..._errors import ProgramError
from ..device import pending
from . import graphs
from .job import Group, Job
from .tensors import read, write

# A checksum of the group's name, the tag, and the number of bytes that follow.
_LABEL = struct.Struct("<qqq")

Channel = tuple[Job, int, int, int]
"""The job, the peer, the group's checksum and the tag."""

_early: defaultdict[Channel, deque[Tensor]] = defaultdict(deque)
_posted: defaultdict[Channel, deque["Receive"]] = defaultdict(deque)
# C++ finds an object's Python methods only while Python holds it.
_not_waited_for: set["Receive"] = set()


def _channel(group: Group, peer: int, tag: int) -> Channel:
    if not 0 <= peer < len(group.ranks):
        raise ValueError(f"a group of {len(group.ranks)} ranks has no rank {peer}")
    return group.job, group.ranks[peer], zlib.crc32(group.name.encode()), tag


def send(group: Group, tensor: Tensor, peer: int, tag: int) -> None:
    channel = _channel(group, peer, tag)
    data = read(tensor).view(torch.uint8)
    if peer == group.position:
        _early[channel].append(data.clone())
        return
    label = torch.frombuffer(bytearray(_LABEL.pack(*channel[2:], len(data))), dtype=torch.uint8)
    graphs.send(group, label, channel[1])
    graphs.send(group, data, channel[1])


def _next(group: Group, channel: Channel) -> Tensor:
    job, peer = channel[:2]
    while not _early[channel]:
        if peer == group.ranks[group.position]:
            raise ProgramError(f"rank {peer} waits for a message from itself, which it has not sent")
        checksum, tag, count = _LABEL.unpack(graphs.receive(group, _LABEL.size, peer).numpy())
        _early[job, peer, checksum, tag].append(graphs.receive(group, count, peer))
    return _early[channel].popleft()


class Receive(torch.distributed.Work):
    def __init__(self, group: Group, tensor: Tensor, peer: int, tag: int) -> None:
        super().__init__()
        self._group = group
        self._tensor = tensor
        self._channel = _channel(group, peer, tag)
        _posted[self._channel].append(self)
        _not_waited_for.add(self)

    def _fill(self) -> None:
        data = _next(self._group, self._channel)
        if len(data) != self._tensor.nbytes:
            raise ProgramError(
                f"the ranks disagree: rank {self._channel[1]} sent {len(data)} bytes, and rank "
                f"{self._group.ranks[self._group.position]} receives them in a tensor of {self._tensor.nbytes}"
            )
        if len(data):
            write(self._tensor, data.view(self._tensor.dtype))

    def wait(self, timeout: timedelta | None = None) -> bool:
        with pending.lock:
            _not_waited_for.discard(self)
            while self in _posted[self._channel]:
                _posted[self._channel].popleft()._fill()
        return True

    def is_completed(self) -> bool:
        """Nothing happens behind the program's back, so asking is waiting."""
        return self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._tensor]

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

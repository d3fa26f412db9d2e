"""Carries a rank's messages over PyTorch's Gloo, which only ever sees bytes between two ranks.

Gloo can only wait for one transfer, of a known size. So each peer has a thread that sends and one that receives, and a
message starts with a frame of fixed size. A rank that leaves says so, and each peer says so in return: that ends the
threads, which would abort the process if they came back from Gloo while the interpreter exits.
"""

import ipaddress
import os
import queue
import struct
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
from torch.distributed import ProcessGroupGloo, Store

_LENGTH = struct.Struct("<q")
_GOODBYE = -1
# With it, what ranks say besides their data takes one transfer.
_FRAME_BYTES = 1024
_HEAD_BYTES = _FRAME_BYTES - _LENGTH.size
# A wait that times out closes all of Gloo's connections, so the rank's own clock is the only one.
_FOREVER = timedelta(days=3650)
# A peer answers at once, unless its process is stopped.
_SECONDS_TO_LEAVE = 10


def _is_on_one_host(ranks: int) -> bool:
    """A launcher says so, or else the ranks have met at an address that only this host can reach."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return ranks == 1 or os.environ["LOCAL_WORLD_SIZE"] == os.environ.get("WORLD_SIZE")
    address = os.environ.get("MASTER_ADDR", "")
    try:
        return ranks == 1 or address == "localhost" or ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _connect(store: Store, rank: int, ranks: int, timeout: timedelta) -> ProcessGroupGloo:
    if not _is_on_one_host(ranks):
        return ProcessGroupGloo(store, rank, ranks, timeout)
    options = ProcessGroupGloo._Options()
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return ProcessGroupGloo(store, rank, ranks, options)


class Carrier:
    def __init__(self, store: Store, rank: int, ranks: int, timeout: timedelta) -> None:
        self._gloo = _connect(store, rank, ranks, timeout)
        self._outboxes: dict[int, queue.SimpleQueue[bytearray | None]] = {
            peer: queue.SimpleQueue() for peer in range(ranks) if peer != rank
        }
        self._threads: list[threading.Thread] = []
        # For each peer that is still there, the messages that have not left yet.
        self._unsent = dict.fromkeys(self._outboxes, 0)
        self._progress = threading.Condition()

    def start(self, deliver: Callable[[int, bytearray | None], None]) -> None:
        """`deliver` gets each peer's messages in order, and then `None`."""
        for peer in self._outboxes:
            self._threads.append(threading.Thread(target=self._send_all, args=(peer,), daemon=True))
            self._threads.append(threading.Thread(target=self._receive_all, args=(peer, deliver), daemon=True))
        for thread in self._threads:
            thread.start()

    def post(self, peer: int, message: bytearray) -> None:
        self._count(peer, 1)
        self._outboxes[peer].put(message)

    def drain(self) -> None:
        """Waits for what was posted to leave, since a process may end without warning."""
        with self._progress:
            self._progress.wait_for(lambda: not any(self._unsent.values()), _SECONDS_TO_LEAVE)

    def _count(self, peer: int, change: int) -> None:
        with self._progress:
            if peer in self._unsent:
                self._unsent[peer] += change
                self._progress.notify_all()

    def close(self) -> None:
        """Returns when what was posted has arrived."""
        for outbox in self._outboxes.values():
            outbox.put(None)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _transfer(self, start: Callable[..., torch.distributed.Work], peer: int, data: bytearray, offset: int) -> None:
        if len(data) > offset:
            start([torch.frombuffer(data, dtype=torch.uint8, offset=offset)], peer, 0).wait(_FOREVER)

    def _send_all(self, peer: int) -> None:
        def send_frame(length: int, head: bytes | bytearray) -> None:
            self._transfer(self._gloo.send, peer, bytearray(_LENGTH.pack(length) + head).ljust(_FRAME_BYTES), 0)

        try:
            while (message := self._outboxes[peer].get()) is not None:
                send_frame(len(message), message[:_HEAD_BYTES])
                self._transfer(self._gloo.send, peer, message, _HEAD_BYTES)
                self._count(peer, -1)
            send_frame(_GOODBYE, b"")
        except RuntimeError:
            # The connection is broken, which the receiving thread reports.
            return
        finally:
            with self._progress:
                del self._unsent[peer]
                self._progress.notify_all()

    def _receive_all(self, peer: int, deliver: Callable[[int, bytearray | None], None]) -> None:
        frame = bytearray(_FRAME_BYTES)
        try:
            while True:
                self._transfer(self._gloo.recv, peer, frame, 0)
                [length] = _LENGTH.unpack_from(frame)
                if length == _GOODBYE:
                    return
                message = bytearray(length)
                message[:_HEAD_BYTES] = frame[_LENGTH.size :][:length]
                self._transfer(self._gloo.recv, peer, message, _HEAD_BYTES)
                deliver(peer, message)
        except RuntimeError:
            return
        finally:
            deliver(peer, None)
            self._outboxes[peer].put(None)

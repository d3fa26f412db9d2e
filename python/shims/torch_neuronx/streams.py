"""Streams and events. Operations run in the order of their calls, which honours any order that these could ask for."""

import contextlib
import time
from typing import Any

import torch

from . import _registration


@_registration.untraced
def synchronize(device: Any = None) -> None:
    """Runs the operations that have been gathered."""
    if _registration.is_loaded():
        _registration.device().pending.flush()


class Event:
    """Its times are those of the emulation. `opentrn profile` models the chip's."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self.enable_timing = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        if self.enable_timing:
            synchronize()
            self._seconds = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        """What is called later runs later."""

    def query(self) -> bool:
        synchronize()
        return True

    def synchronize(self) -> None:
        synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end_event._seconds - self._seconds) * 1000


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **_: Any) -> "Stream":
        return super().__new__(cls, torch.device("neuron", 0))

    def wait_event(self, event: Any) -> None:
        """What is called later runs later."""

    def wait_stream(self, stream: Any) -> None:
        """What is called later runs later."""

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        synchronize()
        return True

    def synchronize(self) -> None:
        synchronize()


def current_stream(device: Any = None) -> Stream:
    return Stream()


def set_stream(stream: Stream | None) -> None:
    """All streams are one."""


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


default_stream = current_stream
StreamContext = stream

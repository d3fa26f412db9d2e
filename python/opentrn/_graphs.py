"""Compiling a framework's graph through the cache, and telling the user of it."""

import logging
import time
from collections.abc import Collection, Iterable

from . import _native, _portability
from ._model import Model
from ._native import Flags, file_stem, save

__all__ = ["Flags", "announce", "compile_graph", "file_stem", "save"]

_log = logging.getLogger("opentrn")


def compile_graph(
    name: str, hlo: bytes, flags: Flags, grid: tuple[int, int] = (1, 1), *, unchecked: Collection[str] = ()
) -> tuple[bytes, Model]:
    """`grid` is the number of replicas and of partitions. `unchecked` has portability rules that do not apply."""
    start = time.perf_counter()
    neff, model, notes, stem, was_cached = _native.build_graph(name, hlo, flags, grid)
    announce(name, stem, [note for note in notes if note[0] not in unchecked], was_cached, time.perf_counter() - start)
    return neff, Model(model)


def announce(name: str, stem: str, notes: Iterable[_portability.Note], was_cached: bool, seconds: float) -> None:
    """Gives a graph's warnings, and logs its time."""
    if notes := list(notes):
        _portability.give(notes, name, strict=_native.settings().strict)
    _log.info("%s %s in %.2f s", "loaded" if was_cached else "compiled", stem, seconds)

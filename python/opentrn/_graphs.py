"""What the JAX plugin and the PyTorch back end share: compiling through the cache."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Collection

from . import _cache, _native, _portability
from ._errors import InputError
from ._model import Model, load
from ._native import Flags

_log = logging.getLogger("opentrn")


def compile_graph(
    name: str, hlo: bytes, flags: Flags, grid: tuple[int, int] = (1, 1), *, unchecked: Collection[str] = ()
) -> tuple[bytes, Model]:
    """`grid` is the number of replicas and of partitions. `unchecked` has portability rules that do not apply."""
    start = time.perf_counter()
    key = _cache.key("hlo", hlo, repr(flags), str(grid))
    try:
        notes = _cache.find_notes(key)
        if found := _cache.find(_with_notes(key, notes)):
            neff, model = found
        else:
            neff, notes = _native.compile(hlo, flags, grid)
            model = load(neff)
            _cache.store(_with_notes(key, notes), neff)
            _cache.store_notes(key, notes)
        _portability.give((note for note in notes if note[0] not in unchecked), name, strict=_native.settings().strict)
    finally:
        # A graph that does not compile is the one most worth having.
        stem = file_stem(name, _digest(hlo, flags, grid))
        save(f"{stem}.hlo", hlo)
    save(f"{stem}.neff", neff)
    _log.info("%s %s in %.2f s", "loaded" if found else "compiled", stem, time.perf_counter() - start)
    return neff, model


def _with_notes(key: str, notes: list[_portability.Note]) -> str:
    """A NEFF that has notes is found only by way of them, so that no process misses a warning."""
    return _cache.key(key, json.dumps(notes)) if notes else key


def _digest(hlo: bytes, *settings: object) -> str:
    return hashlib.sha256(hlo + repr(settings).encode()).hexdigest()[:12]


def file_stem(name: str, digest: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:80]}-{digest[:12]}"


def save(name: str, content: bytes) -> None:
    if folder := _native.settings().save_neffs:
        try:
            os.makedirs(folder, exist_ok=True)
            _native.write_file(folder / name, content, None)
        except OSError as error:
            raise InputError(f"OPENTRN_SAVE_NEFFS: {str(folder)!r} cannot be written: {error.strerror}") from None

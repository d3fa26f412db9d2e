"""What the JAX plugin and the PyTorch back end share: their settings, and compiling through the cache."""

import hashlib
import logging
import os
import re
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from . import _cache, _native
from ._errors import InputError
from ._model import Model, load

_TARGETS = {name: names[0] for names, _, _ in _native.chips() for name in names}
_AUTO_CASTS = {"none": "none", "matmult": "matmult", "matmul": "matmult", "all": "all"}
_SWITCHES = {**dict.fromkeys(["0", "false", "no", "off"], ""), **dict.fromkeys(["1", "true", "yes", "on"], "on")}
_MOST_DEVICES = 1024

_log = logging.getLogger("opentrn")


class Flags(NamedTuple):
    target: str
    auto_cast: str


def _choice(source: str, value: object, choices: dict[str, str]) -> str:
    chosen = choices.get(str(value).strip().lower())
    if chosen is None:
        raise InputError(f"{source} is {value!r}; choose from {', '.join(choices)}")
    return chosen


def _flag(name: str, given: str | None, variables: list[str], choices: dict[str, str], default: str) -> str:
    vendors = re.findall(rf"(?:^|\s)--{name}[= ]\s*(\S+)", os.environ.get("NEURON_CC_FLAGS", ""))
    sources = [(name.replace("-", "_"), given), *((variable, os.environ.get(variable)) for variable in variables)]
    sources += [(f"--{name} in NEURON_CC_FLAGS", value) for value in reversed(vendors)]
    return next((_choice(source, value, choices) for source, value in sources if value), default)


def flags(target: str | None = None, auto_cast: str | None = None) -> Flags:
    """An argument wins over our variables, and those over the vendor's."""
    return Flags(
        _flag("target", target, ["OPENTRN_TARGET", "NEURON_PLATFORM_TARGET_OVERRIDE"], _TARGETS, "trn2"),
        _flag("auto-cast", auto_cast, ["OPENTRN_AUTO_CAST"], _AUTO_CASTS, "none"),
    )


def switch(variable: str) -> bool:
    return bool(_choice(variable, os.environ.get(variable) or "0", _SWITCHES))


def count(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= _MOST_DEVICES):
        raise InputError(f"{variable} is {text!r}, but must be a number from 1 to {_MOST_DEVICES}")
    return int(text) if text else None


def compile_graph(name: str, hlo: bytes, flags: Flags, grid: tuple[int, int] = (1, 1)) -> tuple[bytes, Model]:
    """`grid` is the number of replicas and of partitions."""
    start, key = time.perf_counter(), _cache.key("hlo", hlo, *flags, str(grid))
    try:
        if found := _cache.find(key):
            neff, model = found
        else:
            neff, notes = _native.compile(hlo, *flags, grid)
            model = load(neff)
            for note in notes:
                warnings.warn(note, stacklevel=2)
            # A graph with a warning is compiled in each process, so that each is warned.
            if not notes:
                _cache.store(key, neff)
    finally:
        # A graph that does not compile is the one most worth having.
        stem = file_stem(name, _digest(hlo, flags, grid))
        save(f"{stem}.hlo", hlo)
    save(f"{stem}.neff", neff)
    _log.info("%s %s in %.2f s", "loaded" if found else "compiled", stem, time.perf_counter() - start)
    return neff, model


def _digest(hlo: bytes, *settings: object) -> str:
    return hashlib.sha256(hlo + repr(settings).encode()).hexdigest()[:12]


def file_stem(name: str, digest: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:80]}-{digest[:12]}"


def save(name: str, content: bytes) -> None:
    if folder := os.environ.get("OPENTRN_SAVE_NEFFS"):
        try:
            os.makedirs(folder, exist_ok=True)
            _native.write_file(Path(folder, name), content, None)
        except OSError as error:
            raise InputError(f"OPENTRN_SAVE_NEFFS: {folder!r} cannot be written: {error.strerror}") from None

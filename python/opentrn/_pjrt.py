"""The PJRT library's host: what `crates/python/src/pjrt.rs` calls for it.

The library works alone. Inside Python it gains warnings, `opentrn.reports()` and Ctrl-C, and has jaxlib at hand.
"""

import atexit
import ctypes
import functools
import importlib
import json
import os
from pathlib import Path

from . import _cache, _graphs, _linux, _native, _reports, _stablehlo
from ._errors import InputError, UnsupportedError
from ._jax import releases

# These calls hold the addresses of Python functions, whose meaning no key can see.
_CALLS_INTO_PYTHON = (b"CustomSPMDPartitioning", b"InspectSharding")


def library_path() -> str:
    return os.path.join(os.path.dirname(os.path.abspath(_native.__file__)), _linux.PJRT_LIBRARY)


@functools.cache
def attach() -> None:
    library = ctypes.CDLL(library_path())
    library.OpentrnAttachHost.restype = library.OpentrnLeave.restype = None
    library.OpentrnAttachHost(ctypes.c_void_p(_native.pjrt_host()))
    atexit.register(library.OpentrnLeave)


def convert(request: bytes, module: bytes) -> bytes:
    """The HLO that each device runs."""
    try:
        importlib.import_module("jax")
    except ImportError:
        raise UnsupportedError(
            f"not supported: StableHLO and automatic partitioning need `pip install '{releases.REQUIREMENT}'`"
        ) from None
    try:
        releases.warn_if_untested()
        return _converted(request, module)
    except releases.MOVED as error:
        raise releases.explained(error) from None
    except ValueError as error:
        raise InputError(str(error)) from None


def _converted(request: bytes, module: bytes) -> bytes:
    partitioning = _stablehlo.Partitioning(**json.loads(request))
    if partitioning.is_first_format and partitioning.partitions > 1:
        from ._jax.first_format import with_saved_shardings

        module = with_saved_shardings(module)
    if partitioning.partitions == 1 or any(call in module for call in _CALLS_INTO_PYTHON):
        return _stablehlo.for_each_device(module, partitioning)
    key = _cache.key("partitioned", _converter(), request, module)
    if (hlo := _cache.find_bytes(key)) is None:
        hlo = _stablehlo.for_each_device(module, partitioning)
        _cache.store_bytes(key, hlo)
    return hlo


@functools.cache
def _converter() -> str:
    """All that decides what a module becomes."""
    from jaxlib import version

    return _cache.key(version.__version__, os.environ.get("XLA_FLAGS", ""), Path(_stablehlo.__file__).read_bytes())


def built(account: bytes, _: bytes) -> None:
    graph = json.loads(account)
    notes = [(note["rule"], note["text"], note["file"], note["line"]) for note in graph["notes"]]
    _graphs.announce(graph["name"], graph["stem"], notes, graph["was_cached"], graph["seconds"])


def record(report: bytes, _: bytes) -> None:
    _reports.collect(json.loads(report))

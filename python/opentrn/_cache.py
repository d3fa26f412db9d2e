"""The compile cache, whose rules are in `crates/runtime/src/framework/cache.rs`."""

from . import _native
from ._model import Model
from ._native import find_bytes, store_bytes
from ._native import store_neff as store

__all__ = ["find", "find_bytes", "key", "store", "store_bytes"]


def key(*parts: str | bytes) -> str:
    return _native.cache_key([part.encode() if isinstance(part, str) else part for part in parts])


def find(key: str) -> tuple[bytes, Model] | None:
    """A NEFF, and its model."""
    found = _native.find_neff(key)
    return None if found is None else (found[0], Model(found[1]))

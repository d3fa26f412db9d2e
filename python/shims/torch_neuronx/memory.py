"""The bytes that the device's storages hold. Nothing is cached, so as many are reserved as are allocated."""

from typing import Any

from . import _registration


def _usage() -> Any:
    return _registration.device().memory.usage


@_registration.untraced
def memory_allocated(device: Any = None) -> int:
    return _usage().current if _registration.is_loaded() else 0


@_registration.untraced
def max_memory_allocated(device: Any = None) -> int:
    return _usage().peak if _registration.is_loaded() else 0


@_registration.untraced
def reset_peak_memory_stats(device: Any = None) -> None:
    if _registration.is_loaded():
        _usage().peak = _usage().current


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """No statistic accumulates."""


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    levels = {"current": memory_allocated(), "peak": max_memory_allocated()}
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    return {**{kind: {"all": dict(levels)} for kind in kinds}, "num_alloc_retries": 0, "num_ooms": 0}


def memory_stats(device: Any = None) -> dict[str, int]:
    flat = {}
    for kind, value in memory_stats_as_nested_dict().items():
        levels = value["all"].items() if isinstance(value, dict) else ()
        flat.update({f"{kind}.all.{level}": count for level, count in levels} or {kind: value})
    return flat


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"neuron:0: {memory_allocated():,} bytes are allocated, and at most {max_memory_allocated():,} have been"


@_registration.untraced
def empty_cache() -> None:
    """Pending operations hold the memory that they read, so this runs them."""
    if _registration.is_loaded():
        _registration.device().pending.flush()


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated

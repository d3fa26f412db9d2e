"""What the vendor's `neuron-profile` writes, made from a modelled run."""

from pathlib import Path
from typing import Any


def trace_paths(trace: Path, executions: int, every: int) -> list[Path]:
    """The trace of each execution that is profiled. That of the first has no number."""
    numbers = range(every, max(executions, every) + 1, every) if every > 1 else [1]
    return [trace if n == 1 else trace.with_name(f"{trace.stem}_exec_{n}.ntff") for n in numbers]


def summary(profile: dict[str, Any]) -> dict[str, Any]:
    return {"total_time": profile["total_ns"] / 1e9, "modelled": True}

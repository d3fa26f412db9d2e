"""What every check is given, and the ways in which one concludes."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .command import Failure, compile_hlo
from .corpus import Case
from .workloads import Size


@dataclass
class Run:
    cases: list[Case]
    scratch: Path
    only: str
    every: int
    target: str
    cores: int
    size: Size | None

    def compile(self, hlo: bytes) -> Path:
        return compile_hlo(hlo, self.scratch, self.target, cores=self.cores)


class Tally:
    """Of cases that pass or fail. A group whose name ends in `(open)` is reported and not counted."""

    def __init__(self) -> None:
        self.passed: Counter[str] = Counter()
        self.tried: Counter[str] = Counter()

    @contextlib.contextmanager
    def attempt(self, group: str, name: str) -> Iterator[None]:
        """The case fails if the block raises `Failure`."""
        self.tried[group] += 1
        try:
            yield
        except Failure as failure:
            print(f"FAIL {name} ({group}): {failure}", flush=True)
        else:
            self.passed[group] += 1

    def close(self) -> bool:
        for group in sorted(self.tried):
            print(f"{group}: {self.passed[group]} of {self.tried[group]}")
        counted = [group for group in self.tried if not group.endswith("(open)")]
        passed = sum(self.passed[group] for group in counted)
        tried = sum(self.tried[group] for group in counted)
        print(f"{passed} passed, {tried - passed} failed")
        return 0 < tried == passed


def conclude(ratios: Sequence[float], what: str, most: float, worst: float = float("inf")) -> bool:
    """Whether the geometric mean is at most `most`, and no ratio is above `worst`."""
    mean = statistics.geometric_mean(ratios)
    print(f"{mean:.2f}x {what} (geometric mean of {len(ratios)}), at worst {max(ratios):.2f}x")
    return mean <= most and max(ratios) <= worst


def conclude_errors(errors: Sequence[float], what: str, most: float) -> bool:
    """Whether the mean of these relative errors is at most `most`."""
    mean = statistics.mean(errors)
    print(f"mean error {mean:.1%}, worst {max(errors):.1%} over {len(errors)} {what}")
    return mean <= most

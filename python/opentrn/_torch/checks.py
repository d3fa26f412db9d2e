"""The errors that eager PyTorch raises from the values of tensors. The chip looks for them, and the host raises."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from .._errors import ProgramError
from .hlo import Value, concatenate
from .source import UNKNOWN, Line, described

# Below every integer. It is finite, since the sanitizer warns of an infinity in an output.
_PASSED = -(2.0**100)


class OutOfRange(ProgramError, IndexError):
    """PyTorch raises IndexError from some operations and RuntimeError from others. This is both."""


@dataclass
class Checks:
    """Those of one graph. Each has an element of the graph's last output: a value that is wrong, or else `_PASSED`."""

    place: tuple[str, Line] = ("", UNKNOWN)
    """The operation that is being translated, and the line that it was traced at."""
    _verdicts: list[Value] = field(default_factory=list)
    _errors: list[tuple[type[Exception], str, tuple[str, Line]]] = field(default_factory=list)

    def index(self, index: Value, dimension: int, size: int, *, wraps: bool) -> None:
        """`wraps` allows negative indices, which count from the end."""
        wrong = (index < (-size if wraps else 0)) | (index >= size)
        message = f"index out of range: index {{:.0f}} is out of bounds for dimension {dimension} with size {size}"
        self._add(index, wrong, OutOfRange, message)

    def divisor(self, divisor: Value) -> None:
        self._add(divisor, divisor.eq(0), ProgramError, "ZeroDivisionError: an integer is divided by zero")

    def probability(self, chance: Value) -> None:
        wrong = ((chance >= 0) & (chance <= 1)).unary("not")
        self._add(wrong, wrong, ProgramError, "a probability is not between 0 and 1")

    def holds(self, condition: Value, message: str) -> None:
        self._add(~condition, ~condition, ProgramError, message.replace("{", "{{").replace("}", "}}"))

    def _add(self, value: Value, wrong: Value, error: type[Exception], message: str) -> None:
        if prod(value.shape):
            culprit = value.to("f32").where(wrong, _PASSED).reduce("maximum", range(value.rank))
            self._verdicts.append(culprit.reshape([1]))
            self._errors.append((error, message, self.place))

    def outputs(self) -> list[Value]:
        return [concatenate(self._verdicts, 0)] if self._verdicts else []

    def finished(self) -> "Checks":
        """Without the graph, which would otherwise stay in memory."""
        return Checks(_errors=self._errors)

    def __len__(self) -> int:
        return len(self._errors)

    def first_error(self, verdicts: Sequence[float]) -> Exception | None:
        for value, (error, message, place) in zip(verdicts, self._errors, strict=True):
            if value != _PASSED:
                return error(f"{message.format(value)}\n  in {described(*place)}")
        return None

"""What a search found."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# About a screen.
_MOST_SHOWN = 20


@dataclass(eq=False)
class Variant:
    """One set of parameters that was tried."""

    __module__ = "opentrn"

    parameters: dict[str, Any]
    total_ns: float | None = None
    """The modelled time, if it compiled."""
    error: str | None = None
    """Why it did not compile, or what was wrong with its run."""
    checked: bool = False
    """Whether it ran under the sanitizer and gave the expected results."""

    def __str__(self) -> str:
        return ", ".join(f"{name}={_spelled(value)}" for name, value in self.parameters.items())

    def _row(self) -> tuple[str, str, str]:
        time = "" if self.total_ns is None else f"{self.total_ns / 1000:.2f}"
        return time, str(self), "checked" if self.checked else (self.error or "").partition("\n")[0]


def _spelled(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


@dataclass(repr=False)
class Tuning:
    """What `autotune` found. Calling it calls the kernel with the best parameters, and printing it gives a table."""

    __module__ = "opentrn"

    kernel: Callable[..., Any]
    best: Variant
    """The fastest variant that gave the expected results."""
    variants: list[Variant]
    """All that were tried, the fastest first, and then those that did not compile."""
    space_size: int

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(*args, **{**self.best.parameters, **kwargs})

    def _summary(self) -> str:
        compiled = sum(variant.total_ns is not None for variant in self.variants)
        return f"best: {self.best} ({len(self.variants)} of {self.space_size} variants tried, {compiled} compiled)"

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [("modelled us", "parameters", ""), *(variant._row() for variant in self.variants[:_MOST_SHOWN])]
        if len(self.variants) > _MOST_SHOWN:
            rows.append(("", f"and {len(self.variants) - _MOST_SHOWN} more in `.variants`", ""))
        return rows

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(parameters) for _, parameters, _ in rows)
        lines = (f"{time:>12}  {parameters:{width}}  {note}".rstrip() for time, parameters, note in rows)
        return "\n".join([self._summary(), *lines])

    def _repr_html_(self) -> str:
        cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in self._rows())
        return f"<p>{html.escape(self._summary())}</p><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

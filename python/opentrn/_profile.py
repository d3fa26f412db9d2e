"""Modelled time on the chip."""

import json
import os
from typing import Any

from . import _native


class Profile(dict[str, Any]):
    """The fields of `opentrn profile --json`. Printing gives the summary of `opentrn profile`."""

    def __init__(self, native: _native.Profile, read: list[str]) -> None:
        super().__init__(json.loads(native.json()))
        self._native = native
        self._read = read

    @property
    def total_ns(self) -> float:
        """The modelled time of one run."""
        return float(self["total_ns"])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a web page with a timeline and a roofline."""
        self._native.save("html", path, self._read)

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON trace for Perfetto."""
        self._native.save("perfetto", path, self._read)

    def save_ntff(self, path: str | os.PathLike[str]) -> None:
        """Writes the modelled run as an NTFF."""
        self._native.save("ntff", path, self._read)

    def __repr__(self) -> str:
        return self._native.text()

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)

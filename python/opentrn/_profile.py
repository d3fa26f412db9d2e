"""Modelled time on the chip."""

import json
import os
from collections.abc import Mapping
from typing import Any

from . import _native, _profile_html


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

    def diff(self, before: Mapping[str, Any]) -> "ProfileDiff":
        """What changed since `before`, by source line. That is a profile, or its fields as JSON kept them."""
        if not isinstance(before, Mapping):
            raise TypeError(f"diff takes a profile or its fields, and was given a {type(before).__name__}")
        return ProfileDiff(*_native.Profile.diff(json.dumps(dict(before)), json.dumps(self)))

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

    def _repr_html_(self) -> str:
        return _profile_html.profile(self, self._native.html)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class ProfileDiff(dict[str, Any]):
    """The fields of `opentrn profile --diff --json`. Printing gives the summary of `opentrn profile --diff`."""

    def __init__(self, fields: str, text: str) -> None:
        super().__init__(json.loads(fields))
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return _profile_html.diff(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(repr(self))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)

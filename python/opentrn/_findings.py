"""What the sanitizer found."""

import json
import warnings
from typing import Any

from . import _findings_html, _portability


class Findings(list[dict[str, Any]]):
    """The findings of `opentrn check --json`, errors first. Printing gives the text of `opentrn check`."""

    def __init__(self, text: str, report: str) -> None:
        fields = json.loads(report)
        super().__init__(fields["findings"])
        self.for_all_inputs: bool = fields["for_all_inputs"]
        """Whether any other inputs would give the same findings, those about NaNs apart."""
        self._text = text

    @property
    def errors(self) -> list[dict[str, Any]]:
        return [finding for finding in self if finding["severity"] == "error"]

    @property
    def warnings(self) -> list[dict[str, Any]]:
        return [finding for finding in self if finding["severity"] == "warning"]

    def warn(self, strict: bool = False) -> None:
        """Issues the warnings as Python's."""
        for finding in self.warnings:
            if finding["kind"] == "portability":
                site = finding["sites"][0]
                _portability.report("gather-transpose-skip", site["file"], site["line"], strict=strict)
        if any(finding["kind"] != "portability" for finding in self.warnings):
            warnings.warn(self._text, RuntimeWarning, stacklevel=3)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return _findings_html.findings(self, tally=self._text.rpartition("\n")[2])

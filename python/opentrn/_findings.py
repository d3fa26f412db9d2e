"""What the sanitizer found."""

import json
from typing import Any


class Findings(list[dict[str, Any]]):
    """The findings of `opentrn check --json`, errors first. Printing gives the text of `opentrn check`."""

    def __init__(self, text: str, report: str) -> None:
        super().__init__(json.loads(report)["findings"])
        self._text = text

    @property
    def errors(self) -> list[dict[str, Any]]:
        return [finding for finding in self if finding["severity"] == "error"]

    @property
    def warnings(self) -> list[dict[str, Any]]:
        return [finding for finding in self if finding["severity"] == "warning"]

    def __repr__(self) -> str:
        return self._text

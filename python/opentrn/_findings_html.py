"""Findings as a notebook shows them. All text passes through `_code`, which escapes it, so names stay text."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

# As many as the text shows.
LISTED = 20
_COLOURS = {"error": "#d32f2f", "warning": "#b26a00"}
_LEFT = 'style="text-align:left;vertical-align:top"'


def _code(text: object) -> str:
    """A notebook takes dollars for mathematics, outside code."""
    return f'<code style="white-space:pre-wrap">{escape(str(text))}</code>'


def _row(head: str, *lines: object) -> str:
    return f"<tr><th {_LEFT}>{head}</th><td {_LEFT}>{'<br>'.join(_code(line) for line in lines if line)}</td></tr>"


def _place(part: Mapping[str, Any]) -> str:
    return ":".join(str(each) for each in (part["file"], part["line"]) if each)


def _site(site: Mapping[str, Any]) -> str:
    instruction = f"core {site['core']}, {site['engine']} instruction {site['index']}: {site['instruction']}"
    heading = ": ".join(filter(None, [_place(site), site["label"]]))
    return _row("at", heading, site["source"], site["operation"] and f"HLO {site['operation']}", instruction)


def _tensor(tensor: Mapping[str, Any]) -> str:
    facts = [tensor["name"], f"{tensor['dtype']}{tensor['shape']}", f"made at {_place(tensor)}"]
    return _row("tensor", ", ".join(filter(None, facts)), tensor["source"])


def _bytes(where: Mapping[str, Any]) -> str:
    rows = where["partitions"] and "partitions {}..{}".format(*where["partitions"])
    facts = ["{}..{}".format(*where["range"]), rows, where["memory"], where["tensor"]]
    return _row("bytes", ", ".join(filter(None, facts)))


def _finding(finding: Mapping[str, Any]) -> str:
    notes = [*finding["notes"]]
    notes += [f"on ranks {finding['ranks']}"] if finding["ranks"] else []
    notes += [f"{finding['repeats']} more like this"] if finding["repeats"] else []
    rows = [
        *map(_site, finding["sites"]),
        *map(_tensor, finding["tensors"]),
        _bytes(finding["bytes"]) if finding["bytes"] else "",
        *(_row("note", note) for note in notes),
        *(_row("help", advice) for advice in finding["help"]),
    ]
    severity = finding["severity"]
    title = f'<b style="color:{_COLOURS[severity]}">{severity}[{escape(finding["kind"])}]</b>'
    is_open = " open" * (severity == "error")
    summary = f"<summary>{title} {_code(finding['message'])}</summary>"
    return f"<details{is_open}>{summary}<table>{''.join(rows)}</table></details>"


def findings(found: Sequence[Mapping[str, Any]], tally: str) -> str:
    return f"<div>{''.join(map(_finding, found[:LISTED]))}<p>{escape(tally)}</p></div>"

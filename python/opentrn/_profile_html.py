"""Profiles as a notebook shows them. Every cell passes through `_table`, which escapes it, so names stay text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any

# The timeline takes about 200 bytes an instruction, and the notebook's file keeps it.
MOST_INSTRUCTIONS = 10_000
LISTED = 10


def duration(ns: float, sign: str = "") -> str:
    power = sum(abs(ns) >= limit for limit in (1e3, 1e6, 1e9))
    return f"{ns / 1000**power:{sign}.4g} {('ns', 'us', 'ms', 's')[power]}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        # A notebook takes dollars for mathematics, outside code.
        texts = (f"<code>{escape(str(cell))}</code>" if "$" in str(cell) else escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', heads)}{body}</table>" if body else ""


def profile(fields: Mapping[str, Any], page: Callable[[], str]) -> str:
    """Tables, which need no script, and the whole `page` in a frame that can reach nothing outside itself."""

    def share(ns: float) -> list[str]:
        return [duration(ns), f"{ns / max(fields['total_ns'], 1):.0%}"]

    facts = [("time", f"{duration(fields['total_ns'])} modelled"), ("bound by", fields["bound_by_meaning"])]
    facts += [("caution", fields["caution"])] if fields["caution"] else []
    units = [[it["unit"], it["core"], *share(it["active_ns"])] for it in fields["units"] if it["count"]]
    causes = [[it["cause"], *share(it["ns"])] for it in fields["critical_path"]]
    lines = [
        [it["source"], *share(it["critical_ns"]), duration(it["busy_ns"]), it["instructions"]]
        for it in fields["costliest_sources"][:LISTED]
    ]
    if fields["instructions"] <= MOST_INSTRUCTIONS:
        style = "width:100%;height:640px;border:0"
        timeline = f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page())}"></iframe>'
    else:
        timeline = "This program is too long for a notebook. <code>save_html</code> writes its timeline."
    parts = [
        _table([fields["program"] or "program", fields["chip"]], facts),
        _table(["unit", "core", "active", ""], units),
        _table(["critical path", "time", ""], causes),
        _table(["source line", "critical", "", "busy", "instructions"], lines),
        f"<details><summary>Timeline</summary>{timeline}</details>",
    ]
    return f"<div>{''.join(parts)}</div>"


def diff(fields: Mapping[str, Any]) -> str:
    def change(ns: Mapping[str, float]) -> list[str]:
        return [duration(ns["before"]), duration(ns["after"]), duration(ns["change"], "+")]

    def sides(both: Mapping[str, Any], form: str = "") -> list[str]:
        return ["" if both[side] is None else format(both[side], form) for side in ("before", "after")]

    facts = [
        ["time", *change(fields["total_ns"])],
        ["chip", *sides(fields["chip"]), ""],
        ["bound by", *sides(fields["bound_by"]), ""],
        ["uncalibrated", *sides(fields["uncalibrated_share"], ".0%"), ""],
    ]
    causes = [[it["cause"], *change(it["ns"])] for it in fields["critical_path"]]
    lines = [
        [*sides(it["source"]), *change(it["critical_ns"]), duration(it["busy_ns"]["change"], "+")]
        for it in fields["source_lines"][: 2 * LISTED]
        if it["critical_ns"]["change"] or it["busy_ns"]["change"]
    ]
    parts = [
        _table(["", "before", "after", "change"], facts),
        _table(["critical path", "before", "after", "change"], causes),
        _table(["line before", "line after", "critical before", "after", "change", "busy"], lines),
    ]
    return f"<div>{''.join(parts)}</div>"

"""Prints docs/nki-api.md.

usage: opentrn exec -- python scripts/nki_api.py > docs/nki-api.md
"""

import inspect
from collections.abc import Iterator
from enum import Enum
from typing import Any

import nki

HEADER = """\
# NKI API

This page lists every NKI function in opentrn. [NKI](nki.md) describes how kernels run, and
[Instructions](instructions.md) has the chip's instructions that the last column names.
`scripts/nki_api.py` generates the page from the code.

| Status | Meaning |
|---|---|
| native | becomes the chip's own instruction |
| composed | becomes other instructions. Results are as documented; modelled time is that of the parts |
| traced | is evaluated while the kernel is traced, and emits nothing |
| partial | works within the limit that its row states |
| no effect | is accepted, and changes nothing |
| not supported | raises an error that says so |
"""


def row(name: str, value: Any) -> str:
    status, note = getattr(value, "_status", ("traced", ""))
    summary = " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{name}`", status, summary, note)) + " |"


def is_ours(value: Any) -> bool:
    return "nki" in value.__module__.split(".")


def section(title: str, owner: Any) -> Iterator[str]:
    members = {name: value for name, value in sorted(vars(owner).items()) if not name.startswith("_")}
    members = {name: value for name, value in members.items() if not inspect.ismodule(value)}
    members = {name: value for name, value in members.items() if not inspect.isclass(value) or is_ours(value)}
    members = {name: value for name, value in members.items() if not inspect.isfunction(value) or is_ours(value)}
    if inspect.ismodule(owner):
        members = {name: value for name, value in members.items() if name in getattr(owner, "__all__", members)}
    yield f"\n## {title}"
    if rows := [row(name, value) for name, value in members.items() if inspect.isroutine(value)]:
        yield "\n".join(["\n| Function | Status | Does | How |\n|---|---|---|---|", *rows])
    others = [name for name, value in members.items() if not inspect.isroutine(value)]
    enumerations = [name for name in others if isinstance(members[name], type) and issubclass(members[name], Enum)]
    if others := [name for name in others if name not in enumerations]:
        yield "\nOther names: " + ", ".join(f"`{name}`" for name in others) + "."
    if enumerations:
        yield "\n| Enumeration | Members |\n|---|---|"
        yield from (f"| `{name}` | {', '.join(members[name].__members__)} |" for name in enumerations)


def page() -> str:
    modules = [name for name in vars(nki)["__all__"] if inspect.ismodule(getattr(nki, name))]
    owners: dict[str, Any] = {"nki": nki, **{f"nki.{name}": getattr(nki, name) for name in modules}}
    owners |= {"NkiTensor": nki.language.NkiTensor, "NkiInstruction": nki.isa.NkiInstruction}
    return "\n".join(
        [HEADER.rstrip(), *(line for title, owner in owners.items() for line in section(title, owner)), ""]
    )


if __name__ == "__main__":
    print(page(), end="")

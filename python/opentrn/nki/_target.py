"""The chip that a kernel is compiled for."""

from dataclasses import dataclass

from .. import _native
from .._errors import InputError
from ._core import targets


@dataclass(frozen=True)
class Target:
    name: str
    generation: int
    """NKI's numbering, in which trn1 is 2."""
    sbuf_bytes: int
    """Of one partition."""
    addressable_bytes: int
    """What a kernel may lay out itself."""


_NAMES = {
    name: Target(names[0], generation, sbuf_bytes, addressable_bytes)
    for names, generation, sbuf_bytes, addressable_bytes in targets()
    for name in [*names, f"gen{generation}"]
}


def named_target(name: str, source: str = "the target") -> Target:
    if str(name).lower() not in _NAMES:
        raise InputError(f"{source} is {name!r}; choose from {', '.join(_NAMES)}")
    return _NAMES[name.lower()]


def chosen_target(own: str | Target | None = None) -> Target:
    """A graph's chip, or else the environment's, the kernel's own choice, or the default."""
    if isinstance(own, Target):
        return own
    return named_target(_native.target(own))

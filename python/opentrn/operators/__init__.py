"""Custom operators in C for the GpSimd cores, called from NumPy, JAX, PyTorch or NKI.

histogram = opentrn.operators.build("histogram.c")["histogram"]
counts = histogram(values, edges, outputs=((8, 16), "int32"))
"""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._errors import Error, InputError
from . import _hlo

__all__ = ["Library", "Operator", "build", "load"]


@dataclass(frozen=True)
class Operator:
    """One operator of a library."""

    name: str
    backend_config: str = field(repr=False)
    """What an HLO `custom-call` to `OpentrnOperator` needs. It holds the whole library."""

    def __call__(self, *inputs: Any, outputs: Any) -> Any:
        """Calls it on NumPy arrays, JAX arrays or PyTorch tensors, and returns the same kind.

        `outputs` is a pair of shape and type, or anything with `.shape` and `.dtype`. A list of them gives a tuple.
        """
        several = isinstance(outputs, list)
        wanted = [_described(each) for each in (outputs if several else [outputs])]
        if not wanted:
            raise InputError("an operator needs at least one output")
        if _any_is(inputs, "torch", "Tensor"):
            from ._torch import call
        elif _any_is(inputs, "jax", "Array"):
            from ._jax import call
        else:
            from ._hlo import call
        results = call(self.backend_config, inputs, wanted)
        return tuple(results) if several else results[0]


def _any_is(values: Sequence[Any], module: str, kind: str) -> bool:
    return module in sys.modules and any(isinstance(value, getattr(sys.modules[module], kind)) for value in values)


def _described(output: Any) -> _hlo.Described:
    if hasattr(output, "shape") and hasattr(output, "dtype"):
        output = output.shape, output.dtype
    if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Sequence)):
        raise InputError(f"an output is a pair of shape and type, such as ((8, 16), 'int32'), not {output!r}")
    return tuple(output[0]), _hlo.type_name(output[1])


class Library(Mapping[str, Operator]):
    """The operators in one ELF file, by name."""

    def __init__(self, elf: bytes) -> None:
        names, self.cores = _native.admit_operators(elf)
        self.elf = elf
        digits = elf.hex()
        self._operators = {name: Operator(name, f"{name}={digits}") for name in names}

    def __getitem__(self, name: str) -> Operator:
        if name not in self._operators:
            raise KeyError(f"the library has no operator {name!r}, only {', '.join(self._operators)}")
        return self._operators[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._operators)

    def __len__(self) -> int:
        return len(self._operators)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the ELF file, whole or not at all."""
        _native.write_file(path, self.elf, None)


def build(
    *sources: str | os.PathLike[str], flags: Sequence[str] = (), cores: int = 8, target: str | None = None
) -> Library:
    """Compiles files of C, as `opentrn custom-op build` does."""
    if not sources or isinstance(flags, str) or cores not in (1, 8):
        raise InputError("build needs at least one source file, a list of flags, and 1 or 8 cores")
    elf, messages = _native.build_operators([os.fspath(source) for source in sources], list(flags), cores, target)
    if messages:
        warnings.warn(messages, stacklevel=2)
    return Library(elf)


def load(library: str | os.PathLike[str] | bytes) -> Library:
    """Opens what `build` or `opentrn custom-op build` made, from a path or from the file's bytes."""
    if isinstance(library, bytes):
        return Library(library)
    elf = _native.read_file(library)
    try:
        return Library(elf)
    except Error as error:
        raise type(error)(f"{os.fspath(library)}: {error}") from None

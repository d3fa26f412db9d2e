"""From HLO to a model."""

import os
from typing import Literal, Protocol, runtime_checkable

from . import _native, _portability, _stablehlo
from ._errors import Error, InputError, UnsupportedError
from ._model import Model


@runtime_checkable
class _Computation(Protocol):
    def as_serialized_hlo_module_proto(self) -> bytes: ...


class CompiledModel(Model):
    """A model made by `compile`, which keeps its NEFF."""

    neff: bytes

    def __init__(self, neff: bytes, source: str | None) -> None:
        super().__init__(_native.Model.from_bytes(neff), [] if source is None else [source])
        self._source = source
        self.neff = neff

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the NEFF, whole or not at all."""
        _native.write_file(path, self.neff, self._source)


def _as_hlo(graph: bytes) -> bytes:
    try:
        return _stablehlo.to_hlo(module) if (module := _native.mlir_in(graph)) else graph
    except ImportError:
        raise UnsupportedError(
            "this is StableHLO, which needs `pip install jaxlib`. "
            'Or save HLO instead: in JAX, `lowered.as_text(dialect="hlo")`'
        ) from None
    except ValueError as error:
        raise InputError(str(error)) from None


def compile(
    hlo: str | os.PathLike[str] | bytes | bytearray | memoryview | _Computation,
    *,
    target: str | None = None,
    auto_cast: Literal["none", "matmult", "all"] | None = None,
    lnc: Literal[1, 2] | None = None,
    strict: bool = False,
) -> CompiledModel:
    """Compiles HLO or StableHLO: a path, the text itself, the bytes of a proto or of text, or an `XlaComputation`.

    An option that is not given is the environment's, or else trn2, no casts and one core. With `lnc=2` the graph is
    split between the two cores of a logical core. Of a wrapped NEFF or a TorchScript file, the NEFF inside is taken.
    `strict` makes an error of a `PortabilityWarning`.
    """
    flags = _native.Flags.direct(target, auto_cast, None if lnc is None else str(lnc))
    source = None
    remarks = None
    if isinstance(hlo, _Computation):
        graph = hlo.as_serialized_hlo_module_proto()
    elif isinstance(hlo, bytes | bytearray | memoryview):
        graph, remarks = _native.unpack_graph(bytes(hlo))
    elif isinstance(hlo, str) and ("\n" in hlo or ("ENTRY" in hlo and "{" in hlo)):
        graph = hlo.encode()
    elif isinstance(hlo, str | os.PathLike):
        path, (graph, remarks) = _native.open_graph(hlo)
        source = os.path.abspath(path)
    else:
        raise InputError(f"hlo must be a path, text, bytes or an XlaComputation, not {type(hlo).__name__}")
    try:
        if remarks is None:
            neff, notes = _native.compile(_as_hlo(graph), flags)
        elif target is None and auto_cast is None and lnc is None:
            neff = graph
            notes = [(None, remark, "", 0) for remark in remarks]
        else:
            raise InputError("target, auto_cast and lnc are for HLO, and this program is compiled already")
    except Error as error:
        raise (error if source is None else type(error)(f"{source}: {error}")) from None
    _portability.give(notes, source or "<HLO>", strict=strict or _native.settings().strict)
    return CompiledModel(neff, source)

"""Rewrites a file that the vendor's `trace` saved, in memory, so that PyTorch can load it without the vendor's library.

Such a file holds objects of a C++ class, whose state is a NEFF and a protobuf that describes it. Each becomes a
package. The module's own code, with the CPU's part of a partitioned model, stays as it is.
"""

import io
import os
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ..._errors import InputError, UnsupportedError
from . import package

_MODULE = b"__torch__.torch.classes.neuron"
_CLASS = b"c" + _MODULE + b"\nModel\n"
# The bytes that hold a string's length. PyTorch's strings need not be UTF-8, which `pickletools` expects.
_STRINGS = {"BINUNICODE": 4, "BINUNICODE8": 8}
_OPCODES = {opcode.code: opcode for opcode in pickletools.opcodes}
_PUTS = ("BINPUT", "LONG_BINPUT")
_GETS = ("BINGET", "LONG_BINGET")
# The description numbers types as Caffe2 did. A type that it lacked is left to the NEFF.
_TYPES = {1: "float32", 2: "int32", 5: "bool", 6: "uint8", 7: "int8", 9: "int16", 10: "int64", 13: "float64"}
# The limit on what a file unpacks to, which is that of a NEFF's payload.
_FREE_UNPACKED_BYTES = 512 << 20
_MAX_RATIO = 64
# What `zipfile` raises for a damaged archive, and then what reading a damaged pickle or protobuf does.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
)


def _varint(data: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = data.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


def _fields(message: bytes, number: int) -> Iterator[Any]:
    """The values of one field of a protobuf, as numbers or bytes."""
    data = io.BytesIO(message)
    while data.tell() < len(message):
        field, form = divmod(_varint(data), 8)
        value = _varint(data) if form == 0 else data.read(_varint(data) if form == 2 else {1: 8, 5: 4}[form])
        if field == number:
            yield value


def _port(message: bytes) -> package.Port:
    packed = b"".join(_fields(message, 2))
    sizes = io.BytesIO(packed)
    shape = [_varint(sizes) for byte in packed if byte < 0x80]
    name, key = (next(_fields(message, number), b"").decode() for number in (1, 6))
    return package.Port(name, _TYPES.get(next(_fields(message, 3), 0), ""), shape, key.replace("->", "."))


def _opcodes(pickle: bytes) -> Iterator[tuple[str, Any, bytes]]:
    """The name, the argument and the bytes of each."""
    data = io.BytesIO(pickle)
    while (start := data.tell()) < len(pickle):
        opcode = _OPCODES[data.read(1).decode("latin-1")]
        if opcode.name in _STRINGS:
            argument: Any = data.read(int.from_bytes(data.read(_STRINGS[opcode.name]), "little"))
        else:
            argument = opcode.arg and opcode.arg.reader(data)
        yield opcode.name, argument, pickle[start : data.tell()]


def _pickled_tensor(key: str, size: int) -> bytes:
    def text(content: str) -> bytes:
        return b"X" + struct.pack("<I", len(content)) + content.encode()

    count = b"\x8a\x08" + struct.pack("<q", size)
    storage = b"(" + text("storage") + b"ctorch\nByteStorage\n" + text(key) + text("cpu") + count + b"tQ"
    rest = b"K\x00(" + count + b"t(K\x01t\x89ccollections\nOrderedDict\n)R"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + rest + b"tR"


def _rewritten(pickle: bytes, packages: dict[str, bytes]) -> bytes:
    """Adds to `packages` the storages that the new pickle names."""
    kept: list[bytes] = []
    # A memo may stand for something that is cut out, so each string and class is spelled out wherever it is used.
    memos: dict[int, tuple[str, Any, bytes]] = {}
    last: tuple[str, Any, bytes] = ("", None, b"")
    state: list[bytes] | None = None
    for opcode in _opcodes(pickle):
        name, argument, data = memos.get(opcode[1], opcode) if opcode[0] in _GETS else opcode
        if name in _PUTS and last[0] in (*_STRINGS, "GLOBAL"):
            memos[argument] = last
        elif data == _CLASS:
            state = []
        elif data.startswith(b"c" + _MODULE + b"\n"):
            raise UnsupportedError(f"not supported: a saved module that holds a {argument.replace(' ', '.')}")
        elif state is None:
            kept.append(data)
        elif name in _STRINGS:
            state.append(argument)
        elif name == "BUILD":
            neff, description = state[:2]
            inputs, outputs = ([*map(_port, _fields(description, number))] for number in (1, 2))
            key = f"neuron{len(packages)}"
            packages[key] = package.pack(neff, package.Description(inputs, outputs)).numpy().tobytes()
            kept.append(_pickled_tensor(key, len(packages[key])))
            state = None
        last = name, argument, data
    return b"".join(kept)


def _refuse_too_large(file: object, members: list[zipfile.ZipInfo]) -> None:
    unpacked = sum(member.file_size for member in members)
    limit = _FREE_UNPACKED_BYTES + _MAX_RATIO * sum(member.compress_size for member in members)
    if unpacked > limit:
        raise InputError(
            f"{file}: it unpacks to {unpacked} bytes, and the limit for its size is {limit}; zip it with no compression"
        )


def converted(file: str | os.PathLike[str] | IO[bytes]) -> IO[bytes]:
    result = io.BytesIO()
    try:
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(result, "w") as new:
            _refuse_too_large(file, old.infolist())
            for name in old.namelist():
                if old.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError(f"{name} is compressed in a way that PyTorch does not read")
                content = old.read(name)
                if name.count("/") == 1 and name.endswith(("/data.pkl", "/constants.pkl")):
                    packages: dict[str, bytes] = {}
                    content = _rewritten(content, packages)
                    for key, data in packages.items():
                        new.writestr(f"{name.removesuffix('.pkl')}/{key}", data)
                elif name.endswith(".py"):
                    content = content.replace(_MODULE + b".Model", b"Tensor")
                # Those files map positions in the code, which have moved.
                if not name.endswith(".debug_pkl"):
                    new.writestr(name, content)
    except (InputError, UnsupportedError):
        raise
    except _DAMAGE as error:
        raise InputError(f"{file}: the file is truncated or corrupted ({error}); save or copy it again") from None
    result.seek(0)
    return result

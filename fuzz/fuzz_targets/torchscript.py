#!/usr/bin/env python3
"""A file that the vendor's `trace` saved, as it is rewritten for `torch.jit.load`, and the packages in a saved module.

An input is an archive, or its members in the form of src/members.rs. `programs` has the command's reader of these.
"""

import contextlib
import io
import sys
import tempfile
import zipfile

import atheris  # type: ignore[import-not-found, import-untyped, unused-ignore]
import torch
from opentrn import InputError, UnsupportedError

with atheris.instrument_imports(include=["opentrn"]):
    from opentrn._torch.tracing import package, vendor

MARK = b"\n@@@"


def members(given: bytes) -> dict[str, bytes]:
    parts = (member.partition(b"\n") for member in given.split(MARK)[1:])
    return {name.decode("latin-1")[:200]: data for name, _, data in parts}


def archive(given: bytes) -> bytes:
    """Made here, since a mutation would break its checksums."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as made:
        for name, data in members(given).items():
            made.writestr(zipfile.ZipInfo(name), data)
    return file.getvalue()


def unpack(data: bytes) -> None:
    package.unpack(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def convert(saved: bytes) -> None:
    # On a file, a damaged offset raises another error than in memory.
    with tempfile.TemporaryFile() as file:
        file.write(saved)
        try:
            converted = vendor.converted(file)
        except (InputError, UnsupportedError):
            return
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(converted) as new:
            for name in set(new.namelist()) - set(old.namelist()):
                unpack(new.read(name))


def exercise(given: bytes) -> None:
    if not given.startswith(MARK):
        return convert(given)
    convert(archive(given))
    for data in filter(None, members(given).values()):
        with contextlib.suppress(InputError, UnsupportedError):
            unpack(data)


if __name__ == "__main__":
    atheris.Setup(sys.argv, exercise)
    atheris.Fuzz()

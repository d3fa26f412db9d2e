"""Driving the built command, and taking NEFFs apart with no code of ours."""

import gzip
import hashlib
import io
import struct
import subprocess
import tarfile

import numpy as np
import pytest

from conformance.command import COMMAND as COMMAND
from conformance.command import EXAMPLES as EXAMPLES
from conformance.command import ROOT as ROOT
from conformance.corpus import HOME as CORPUS


def opentrn(*args, status=0):
    """Runs the command, which must exit with `status`."""
    done = subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def vendor_neffs():
    return sorted(CORPUS.glob("*.neff")) or pytest.skip(f"there is no corpus in {CORPUS}")


def members(neff):
    with tarfile.open(fileobj=io.BytesIO(neff.read_bytes()[1024:])) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def archive(pairs):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in pairs:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def with_header(payload, digest=None, package_version=2):
    header = bytearray(1024)
    struct.pack_into("<4Q", header, 0, package_version, 1024, len(payload), 2)
    digest = digest or hashlib.md5(payload).digest()
    header[0xAC : 0xAC + len(digest)] = digest
    return bytes(header) + payload


def pack(pairs):
    return with_header(gzip.compress(archive(pairs)))


def copying_program(folder, dtype, shape, source="x", target="y"):
    """Assembly whose output is its input. Names are given as the assembly spells them."""
    size, kind = np.dtype(dtype).itemsize * int(np.prod(shape)), f"{np.dtype(dtype).name}{list(shape)}"
    text = f"opentrn-asm 1\ntarget trn2\ninput {source} {kind}\noutput {target} {kind}\n"
    if size:
        text += f"queue q\nblock q 0 semaphore=s8\ncopy from={source}(0)[{size}] to={target}(0)[{size}]\n"
        text += "engine sp\ntrigger queue=q\nnop wait=s8>=16\n"
    (folder / "copy.tasm").write_text(text)
    return folder / "copy.tasm"

"""Vendor-compiled programs give the same bits on every path.

OPENTRN_EVERY=1 takes every program instead of a sample. OPENTRN_OTHER names a second command to compare, such as an Arm
build under qemu-aarch64.
"""

import filecmp
import os
import shlex
import subprocess

from harness import opentrn, vendor_neffs

PATHS = [["--simd", "portable", "--threads", 1], ["--simd", "avx2", "--threads", 3]]
PATHS += [["--schedule-seed", 1], ["--schedule-seed", 2]]


def test_the_same_bits(tmp_path):
    neffs = vendor_neffs()
    if "OPENTRN_EVERY" not in os.environ:
        neffs = [neff for neff in neffs if neff.stat().st_size < 60_000][::12]
    first, again = tmp_path / "first.safetensors", tmp_path / "again.safetensors"
    for neff in neffs:
        opentrn("run", neff, "--random-inputs", "--outputs", first)
        command = ["run", neff, "--random-inputs", "--outputs", again]
        for options in PATHS:
            opentrn(*command, *options)
            assert filecmp.cmp(first, again, shallow=False), (neff, options)
        if "OPENTRN_OTHER" in os.environ:
            subprocess.run([*shlex.split(os.environ["OPENTRN_OTHER"]), *command], check=True)
            assert filecmp.cmp(first, again, shallow=False), neff

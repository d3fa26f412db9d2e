"""Vendor-compiled programs give the same bits on every path.

OPENTRN_EVERY=1 takes every program instead of a sample. OPENTRN_OTHER names a second command to compare, such as an Arm
build under qemu-aarch64.
"""

import filecmp
import json
import os
import re
import shlex
import subprocess

import pytest
from harness import CORPUS, ROOT, opentrn, vendor_neffs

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


def test_each_confirmed_instruction_occurs_in_a_vendor_program():
    """A grade that no file backs would hide a wrong reading from `--strict`."""
    rows = re.findall(r"^\| \w\w \| `(\w+)` \|.*\| confirmed \|", (ROOT / "docs/instructions.md").read_text(), re.M)
    models = sorted(CORPUS.glob("models/*.neff")) or pytest.skip(f"there are no language models in {CORPUS}")
    unseen = set(rows)
    assert len(unseen) > 40
    for neff in [*models, *vendor_neffs()]:
        unseen -= json.loads(opentrn("inspect", neff, "--json").stdout)["instruction_mix"].keys()
    assert not unseen

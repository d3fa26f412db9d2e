"""Takes waits out of sound programs, or makes them impossible.

MUTATIONS=N tries up to N waits of each program, and more programs; `pytest -s` shows the counts.
"""

import collections
import os
import random
import struct

import numpy as np
import opentrn
import pytest
from harness import EXAMPLES, archive, members, vendor_neffs, with_header
from harness import opentrn as command

THOROUGH = "MUTATIONS" in os.environ
WAITS = int(os.environ.get("MUTATIONS", 12))
SEEDS = range(8 if THOROUGH else 3)
STREAMS = tuple(f"/{engine}{n}.bin" for engine in ("PE", "Activation", "Pool", "DVE", "SP") for n in ("", "0"))
AT_LEAST, SEMAPHORES, EXTENSION = 5, 0xA0, 0xDA
LOOP = """HloModule loop
below { s = (s32[], f32[64,300]) parameter(0)  n = s32[] get-tuple-element(s), index=0
  three = s32[] constant(3)  ROOT more = pred[] compare(n, three), direction=LT }
body { s = (s32[], f32[64,300]) parameter(0)  n = s32[] get-tuple-element(s), index=0
  x = f32[64,300] get-tuple-element(s), index=1  one = s32[] constant(1)  next = s32[] add(n, one)
  t = f32[64,300] tanh(x)  y = f32[64,300] multiply(t, x)  ROOT r = (s32[], f32[64,300]) tuple(next, y) }
ENTRY main { x = f32[64,300] parameter(0)  n = s32[] parameter(1)  s = (s32[], f32[64,300]) tuple(n, x)
  w = (s32[], f32[64,300]) while(s), condition=below, body=body  ROOT y = f32[64,300] get-tuple-element(w), index=1 }
"""


def waits(files):
    """The member, and the positions of the mode and the value, of each `>=` wait."""
    for name, data in files.items():
        for slot in range(0, len(data) if name.endswith(STREAMS) else 0, 64):
            fields = {SEMAPHORES: [(4, 8), (32, 36)], EXTENSION: []}.get(data[slot], [(4, 8)])
            yield from ((name, slot + mode, slot + value) for mode, value in fields if data[slot + mode] == AT_LEAST)


def with_count(files, name, position, count):
    data = bytearray(files[name])
    struct.pack_into("<I", data, position, count)
    return opentrn.load(with_header(archive((files | {name: bytes(data)}).items()), digest=bytes(16)))


def outputs(model, inputs, seed=None):
    try:
        return [array.tobytes() for array in model.run(inputs, schedule_seed=seed, threads=1).values()]
    except (opentrn.ProgramError, opentrn.UnsupportedError):
        return None


def made_up(spec, rng):
    is_float = spec.dtype.kind not in "iub"
    return (rng.random(spec.shape, np.float32) if is_float else rng.integers(0, 2, spec.shape)).astype(spec.dtype)


def mutate(neff, tally):
    model, rng = opentrn.load(neff), np.random.default_rng(0)
    if sum(np.prod(spec.shape) for spec in model.inputs + model.outputs) > 1 << (22 if THOROUGH else 19):
        return
    inputs = [np.asarray(made_up(spec, rng)) for spec in model.inputs]
    if model.check(inputs).errors:
        tally["programs that are not sound on random inputs"] += 1
        return
    files, expected = {name: data for name, data in members(neff).items() if ".dbg" not in name}, outputs(model, inputs)
    found = list(waits(files))
    tally["programs"] += 1
    for name, _, value in random.Random(0).sample(found, min(WAITS, len(found))):
        mutant, where = with_count(files, name, value, 0), (neff.name, name, value // 64)
        is_reported = bool(mutant.check(inputs, threads=1).errors)
        is_changed = any(outputs(mutant, inputs, seed) != expected for seed in [None, *SEEDS])
        assert is_reported or not is_changed, where
        kinds = [finding["kind"] for finding in with_count(files, name, value, 1 << 30).check(inputs, threads=1).errors]
        assert kinds == ["deadlock"], where
        tally.update({"waits": 1, "reported": is_reported, "changed the outputs": is_changed})


def test_our_own_programs(tmp_path):
    (tmp_path / "loop.hlo").write_text(LOOP)
    for source in EXAMPLES / "matmul.tasm", EXAMPLES / "two_cores.tasm":
        command("asm", source, "--output", tmp_path / f"{source.stem}.neff")
    for source in EXAMPLES / "transformer_block.hlo", tmp_path / "loop.hlo":
        for chip in ["trn1", "trn2", "trn3"] if THOROUGH else ["trn2"]:
            command("compile", source, "--target", chip, "--output", tmp_path / f"{source.stem}.{chip}.neff")
    tally = collections.Counter()
    for neff in sorted(tmp_path.glob("*.neff")):
        mutate(neff, tally)
    print(dict(tally))
    assert tally["programs"] >= 3 and tally["changed the outputs"] >= 10
    assert not tally["programs that are not sound on random inputs"]


def test_vendor_programs():
    small = [neff for neff in vendor_neffs() if neff.stat().st_size < (150_000 if THOROUGH else 60_000)]
    tally = collections.Counter()
    for neff in small[:: 1 if THOROUGH else 12]:
        try:
            mutate(neff, tally)
        except opentrn.UnsupportedError:
            tally["programs that are not supported"] += 1
    print(dict(tally))
    if not tally["programs"]:
        pytest.skip("the corpus has no small program")
    assert tally["changed the outputs"] >= 5

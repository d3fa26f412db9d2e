"""A loop that never ends stops at a limit, whatever runs it."""

import gpsimd
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn as api
import pytest
from harness import opentrn
from libnrt import ENDLESS
from nki_bench import to_hbm


def branch(folder):
    (folder / "loop.tasm").write_text(ENDLESS)
    return folder / "loop.tasm"


def nki_while(folder):
    @nki.jit
    def kernel(x):
        tile, going = nl.load(x), nisa.register_alloc(1)
        while going:
            nisa.tensor_scalar(tile, tile, nl.add, 1.0)
        return to_hbm(tile)

    kernel.compile(np.zeros((1, 1), np.float32)).save(folder / "loop.neff")
    return folder / "loop.neff"


def operator(folder):
    library = gpsimd.build(folder, {"spin.c": "#include <opentrn.h>\nOPENTRN_OPERATOR(spin) { for (;;) {} }"})
    return gpsimd.program(library, "spin", [], [np.zeros(1, np.uint32)])


@pytest.mark.parametrize("make", [branch, nki_while, pytest.param(operator, marks=gpsimd.needs_compiler)])
def test_every_way_to_run_stops_at_the_limit(tmp_path, make):
    path = make(tmp_path)
    for command in ["run", "--random-inputs"], ["check"], ["profile"], ["debug", "-x", "continue"]:
        done = opentrn(*command, path, "--max-steps", 5000, status=1)
        assert "5000 instructions" in done.stdout + done.stderr
    model = api.load(path)
    inputs = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs]
    with pytest.raises(api.ProgramError, match="5000 instructions"):
        model.run(inputs, max_steps=5000)
    assert "5000 instructions" in str(model.check(inputs, max_steps=5000))

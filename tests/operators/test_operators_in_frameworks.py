"""A custom operator in PyTorch, and on JAX's `neuron` devices, against NumPy."""

import os
import subprocess
import sys

import numpy as np
import opentrn
import pytest
from gpsimd import needs_compiler
from harness import EXAMPLES

pytestmark = needs_compiler
VALUES = np.random.default_rng(0).random((9, 127), np.float32)
EDGES = np.float32([0, 0.5, 1, 2])
EXPECTED = [(np.histogram(2 * row, EDGES)[0] + 1).tolist() for row in VALUES]


@pytest.fixture(scope="module")
def library():
    return opentrn.operators.build(EXAMPLES / "operators/histogram.c")


@pytest.mark.parametrize("backend", [None, "aot_eager", "opentrn"])
def test_pytorch(library, backend):
    torch, histogram = pytest.importorskip("torch", reason="PyTorch is not installed"), library["histogram"]

    def model(x, edges):
        return histogram(2 * x.T, edges, outputs=((x.shape[1], 3), torch.int32)) + 1

    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    assert run(torch.tensor(VALUES.T), torch.tensor(EDGES)).tolist() == EXPECTED


def test_jax_on_neuron_devices(library, tmp_path):
    library.save(tmp_path / "library.elf")
    np.savez(tmp_path / "in.npz", x=VALUES, edges=EDGES)
    script = """if True:
        import jax, numpy, opentrn
        histogram, given = opentrn.operators.load("library.elf")["histogram"], numpy.load("in.npz")
        count = lambda rows: histogram(2 * rows, given["edges"], outputs=((3, 3), "int32")) + 1
        print(jax.jit(jax.vmap(count))(given["x"].reshape(3, 3, -1)).reshape(9, 3).tolist())"""
    settings = os.environ | {"JAX_PLATFORMS": "neuron", "OPENTRN_CACHE": "off"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.stdout == f"{EXPECTED}\n", done.stderr

"""What `neuronxcc.nki` says of a broken kernel."""

import importlib.util
import inspect
import re

import neuronxcc.nki as nki
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import numpy as np
import opentrn
import pytest
from first_bench import output, stored
from nki.isa import NkiValidationError
from nki_bench import saying

pytestmark = pytest.mark.filterwarnings("error")


P, F = nl.arange(128)[:, None], nl.arange(64)[None, :]


def too_wide(x):
    target = nl.ndarray((128, 1024), nl.float32, buffer=nl.psum)
    product = nisa.nc_matmul(nl.load(x), nl.zeros((128, 1024), nl.float32))  # The error is here.
    target[...] = product


BROKEN = [
    ("indices 1 to 128 are out of bounds for dimension 0 of `x`", lambda x: nl.load(x[P + 1, F])),
    ("indices 32 to 71 are out of bounds for dimension 1", lambda x: nl.load(x[P, F + 32], mask=F < 40)),
    ("indices 0 to 99 are out of bounds", lambda x: nl.load(x[:, 0:100])),
    ("more than the chip's 128", lambda x: nl.load(x.reshape((256, 32)))),
    ("is in HBM", lambda x: nl.exp(x)),
    ("must be in HBM", lambda x: nl.load(nl.load(x))),
    ("cannot be mixed", lambda x: nl.load(x[P, :])),
    ("one dimension", lambda x: nl.load(x)[nl.arange(4), 0]),
    ("control flow", lambda x: 1 if P > 3 else 0),
    ("not affine", lambda x: nl.load(x[P, F % 5])),
    ("index those before it", lambda x: nl.exp(nl.zeros((2, nl.par_dim(4), 4), nl.float32))),
    ("only the first dimension", lambda x: nl.exp(nl.load(x)[F, nl.arange(8)[:, None]])),
    ("starts at partition 5", lambda x: nl.exp(nl.load(x)[5:9])),
    ("partitions must match", lambda x: nisa.tensor_tensor(nl.load(x), nl.load(x[:1]), nl.add)),
    ("cannot be reduced", lambda x: nl.sum(nl.load(x), 0)),
    ("DMA cannot reach", lambda x: nisa.dma_copy(dst=output((64, 128)), src=nl.transpose(nl.load(x)))),
    ("cannot have a first value", lambda x: nl.zeros((2, 2), nl.float32, buffer=nl.shared_hbm)),
    ("`x` is immutable", lambda x: (nl.store(x, 0), x)),
    ("another with a grid", lambda x: nki.trace(stored)[2](x)),
    ("at most 128 and 512", too_wide),
]


@pytest.mark.parametrize("message, function", BROKEN)
def test_a_broken_kernel_fails_at_its_line(message, function):
    with pytest.raises(NkiValidationError, match=saying(re.escape(message))) as raised:
        nki.jit(function)(np.ones((128, 64), "f4"))
    lines, first = inspect.getsourcelines(function)
    line = first + next((n for n, text in enumerate(lines) if "The error is here" in text), 0)
    assert (raised.value.file, raised.value.line) == (__file__, line)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: stored(nl.sum(nl.load(x[P, F], mask=F < 50), 1)),
        lambda x: stored(nl.ndarray((2, nl.par_dim(8), 8), nl.float32)[1]),
        lambda x: stored(nl.matmul(nl.load(x[P, F], mask=P < 100), nl.load(x), transpose_x=True)),
        lambda x: stored(nl.load(x[nisa.iota(P + 1, nl.int32), F])),
    ],
)
def test_garbage_fails_the_run(function):
    with pytest.raises(opentrn.ProgramError, match="uninitialized|out-of-bounds"):
        nki.simulate_kernel(function, np.ones((128, 64), "f4"))


@pytest.mark.skipif(importlib.util.find_spec("nki_samples") is not None, reason="the sample kernels are installed")
def test_the_sample_kernels_say_where_they_are():
    with pytest.raises(ModuleNotFoundError, match="nki-samples"):
        import neuronxcc.nki.kernels.attention  # noqa: F401

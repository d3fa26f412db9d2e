"""Small kernels, sound and broken, that several test files call."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
from nki_bench import hbm, sb, to_hbm

ONES = np.ones((128, 4), np.float32)


def on_tile(body):
    return nki.jit(lambda x: to_hbm(body(nl.load(x))))


@nki.jit
def half(x):
    y = hbm(*x.shape)
    nl.store(y[:, :2], nl.load(x[:, :2]))
    return y


@nki.jit
def gather(x, indices):
    """A row whose index is out of range stays unwritten."""
    rows = sb(*x.shape)
    nisa.dma_copy(rows, x.vector_select(0, nl.load(indices)), oob_mode=nisa.oob_mode.skip)
    return to_hbm(nl.add(rows, 1.0))


@nki.jit
def choose(x, mask):
    result = nl.load(x)
    nisa.tensor_copy_predicated(result, sb(*x.shape), nl.load(mask))
    return to_hbm(result)


STEERED = {
    "index": (gather, np.zeros((128, 1), np.uint32), np.full((128, 1), 999, np.uint32)),
    "predicate": (choose, np.zeros((128, 4), np.uint8), np.eye(128, 4, dtype=np.uint8)),
}


@nki.jit
def fill(a, b):
    nl.store(a[:, :2], nl.full((128, 2), 7.0, nl.float32))
    nl.store(b[:, 2:], nl.add(nl.load(b[:, :2]), 2.0))

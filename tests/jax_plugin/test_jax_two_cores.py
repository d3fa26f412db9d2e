"""JAX on both cores of a logical core, which is its default, with kernels of one core and of two."""

import jax
import jax.numpy as jnp
import nki
import nki.language as nl
import numpy as np
import opentrn
import pytest
from jax import lax
from jax_platforms import rand

pytestmark = [pytest.mark.usefixtures("on_neuron"), pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")]


@pytest.mark.parametrize(("size", "cores"), [(None, 2), ("1", 1)])
def test_a_large_graph_takes_the_whole_logical_core(size, cores, monkeypatch):
    if size:
        monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", size)
    x = rand(1024, 2048)
    with opentrn.reports() as reports:
        np.testing.assert_array_equal(jax.jit(lambda x: 2 * x)(x), 2 * x)
    assert [report["cores"] for report in reports] == [cores]


@nki.jit
def add_the_other_half(x):
    """Each core adds its rows and those of the other, which reach it through memory of the kernel's own."""
    y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    core = nl.program_id(0)
    rows = nl.ds(64 * core, 64)
    ours = nl.load(x[rows])
    theirs = nl.ndarray(ours.shape, ours.dtype, nl.sbuf)
    nki.lnc.sendrecv(ours, theirs, 1 - core, 1 - core)
    nl.store(y[rows], nl.add(nl.multiply(ours, 0.5), theirs))
    return y


@nki.jit
def negate(x):
    y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(y, nl.multiply(nl.load(x), -1.0))
    return y


def rounds(x, paired, alone):
    def step(state):
        return state[0] + 1, jnp.tanh(paired(alone(paired(state[1].T))))

    return lax.while_loop(lambda state: state[0] < 3 + (x[0, 0] > 9), step, (0, x))[1]


@pytest.mark.parametrize("flags", ["", "--internal-split-seed=1", "--internal-split-seed=2"])
def test_kernels_of_one_and_of_two_cores_in_one_graph(flags, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", flags)
    x = rand(128, 128)
    with opentrn.reports() as reports:
        got = np.asarray(jax.jit(lambda x: rounds(x, add_the_other_half[2], negate))(x))
    assert [report["cores"] for report in reports] == [2]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = rounds(x, lambda x: x / 2 + jnp.roll(x, 64, 0), jnp.negative)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_kernel_of_two_cores_needs_a_graph_of_two(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--lnc=1")
    with pytest.raises(opentrn.UnsupportedError, match="--lnc 1"):
        jax.jit(lambda x: add_the_other_half[2](x))(rand(128, 128))

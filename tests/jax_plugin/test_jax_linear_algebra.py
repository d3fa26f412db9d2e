"""What JAX builds from complex numbers, the factorisations and the narrowest types, on the chip against the CPU."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_platforms import agrees, rand

pytestmark = [pytest.mark.usefixtures("on_neuron"), pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")]


def square(x):
    values, vectors = jnp.linalg.eigh(x + x.mT)
    slope = jax.grad(lambda x: jnp.linalg.eigvalsh(x + x.mT)[:, 0].sum())(x)
    return values, abs(vectors), slope, jnp.linalg.inv(x), jnp.linalg.det(x), jnp.linalg.det(x + 1j * x.mT)


def deficient(x):
    low = x[:, :2] @ x[:2]
    return (
        jnp.linalg.lstsq(x, x[:, 0] ** 2)[0],
        jnp.linalg.pinv(low),
        jnp.linalg.matrix_rank(low.T),
        jnp.linalg.svd(x[:0]),
    )


def narrow(x):
    x *= 3
    return (x.astype(ml_dtypes.int4) + 1).astype(ml_dtypes.uint4), x.astype(ml_dtypes.float4_e2m1fn)


@pytest.mark.parametrize("function, shape", [(square, (2, 5, 5)), (deficient, (7, 4)), (narrow, (3, 5))])
def test_a_function_agrees_with_the_cpu(function, shape):
    agrees(lambda _: jax.jit(function)(rand(*shape)), 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_cholesky_factor_that_fails_is_all_nan(dtype):
    diagonals = [[4, 9, 1], [1, 1, -1], [1, 1, 0]]
    factors = agrees(lambda _: jax.jit(jnp.linalg.cholesky)(np.array([*map(np.diag, diagonals)], dtype)))
    assert np.isnan(np.asarray(factors)[:, 0, 0]).tolist() == [False, True, True]


def test_among_devices():
    def exchange(x):
        z = jnp.fft.fft(x)
        y = lax.psum(z, "i") + lax.ppermute(z, "i", [(0, 1), (1, 0)]) * lax.all_gather(z, "i")[1]
        return y, jnp.linalg.svd(x, compute_uv=False)

    def function(devices):
        mesh = Mesh(devices[:2], "i")
        return jax.jit(jax.shard_map(exchange, mesh=mesh, in_specs=P("i"), out_specs=P("i")))(rand(4, 3))

    agrees(function)


def test_a_sharded_batch():
    x = rand(2, 4, 4)
    sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices()[:2], "i"), P("i")))
    values, spectrum = jax.jit(lambda x: (jnp.linalg.eigvalsh(x @ x.mT), jnp.fft.rfft2(x)))(sharded)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(x @ x.mT), atol=1e-5)
    np.testing.assert_allclose(spectrum, np.fft.rfft2(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*narrowed to f32")
def test_complex128_is_computed_in_complex64():
    z = rand(5) + 1j * rand(5).astype("f8")[::-1]
    with jax.enable_x64():
        spectrum = jnp.fft.fft(z)
    assert spectrum.dtype == np.complex128
    np.testing.assert_allclose(spectrum, np.fft.fft(z), atol=1e-5)


def test_scaled_matmul():
    x = rand(2, 3, 64).astype(ml_dtypes.float8_e4m3fn)
    scales = (2.0 ** np.arange(-6, 6)).reshape(2, 3, 2).astype(ml_dtypes.float8_e8m0fnu)
    scaled = x.astype("f8") * scales.astype("f8").repeat(32, 2)
    np.testing.assert_allclose(jax.nn.scaled_matmul(x, x, scales, scales), scaled @ scaled.mT, 1e-5)

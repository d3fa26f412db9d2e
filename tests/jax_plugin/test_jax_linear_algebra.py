"""What JAX builds from complex numbers, the factorisations and the narrowest types, on the chip against the CPU."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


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
    return (x.astype(ml_dtypes.int4) + 1).astype(ml_dtypes.uint4), x.astype(ml_dtypes.float4_e2m1fn)


def among_devices(devices):
    def exchange(z):
        pairs = [(0, 1), (1, 0)]
        return lax.psum(z, "i") + lax.ppermute(z, "i", pairs) * lax.all_gather(z, "i")[1]

    mapped = jax.shard_map(exchange, mesh=Mesh(devices[:2], "i"), in_specs=P("i"), out_specs=P("i"))
    return jax.jit(mapped)(normal(4, 3) + 1j * normal(3, 4).T)


def results(platform):
    with jax.default_device(jax.devices(platform)[0]):
        cases = [(square, normal(2, 5, 5)), (deficient, normal(7, 4)), (narrow, normal(3, 5) * 3)]
        return jax.tree.leaves([*(jax.jit(function)(x) for function, x in cases), among_devices(jax.devices(platform))])


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    for ours, theirs in zip(results("neuron"), results("cpu"), strict=True):
        assert {device.platform for device in ours.devices()} == {"neuron"}
        np.testing.assert_allclose(np.asarray(ours).astype("c16"), np.asarray(theirs).astype("c16"), 1e-4, 1e-4)

    # JAX has no rule for this on its CPU.
    x = normal(2, 3, 64).astype(ml_dtypes.float8_e4m3fn)
    scales = (2.0 ** np.arange(-6, 6)).reshape(2, 3, 2).astype(ml_dtypes.float8_e8m0fnu)
    scaled = x.astype("f8") * scales.astype("f8").repeat(32, 2)
    np.testing.assert_allclose(jax.nn.scaled_matmul(x, x, scales, scales), scaled @ scaled.mT, 1e-5)


def test_the_chip_agrees_with_the_cpu():
    environment = os.environ | {"JAX_PLATFORMS": "neuron,cpu", "OPENTRN_CACHE": "off"}
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


if __name__ == "__main__":
    main()

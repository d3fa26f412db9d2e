"""JAX on the platform `neuron` against JAX on the CPU."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def rand(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def mesh_of(devices, **sizes):
    return Mesh(np.array(devices[: np.prod([*sizes.values()])]).reshape([*sizes.values()]), tuple(sizes))


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def blocks(array):
    return {device.id: block for device, block in array.sharding.devices_indices_map(array.shape).items()}


def agrees(function, tolerance=1e-5):
    """`function` is given each platform's devices, with the first as the default. Shardings must agree too."""
    with opentrn.reports() as reports:
        got = function(jax.devices("neuron"))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = function(jax.devices("cpu"))
    assert reports
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert {device.platform for device in ours.devices()} == {"neuron"}
        assert (ours.shape, ours.dtype, blocks(ours)) == (theirs.shape, theirs.dtype, blocks(theirs))
        assert getattr(ours.sharding, "spec", None) == getattr(theirs.sharding, "spec", None)
        # Each device's block, so that every copy of a replicated array counts.
        for own, other in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
            if jnp.issubdtype(ours.dtype, jnp.inexact):
                wide = np.complex128 if jnp.iscomplexobj(ours) else np.float64
                own, other = (np.asarray(each.data, wide) for each in (own, other))
                np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(own.data, other.data)
    return got


def python(*arguments, **settings):
    """Runs a process that has not been told which platform to use, unless `settings` do."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"} | settings
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done

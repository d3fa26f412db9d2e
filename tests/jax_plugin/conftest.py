"""Elsewhere JAX is the reference, on the CPU. A file that asks for this fixture has it start again, on the chip."""

import jax
import pytest
from jax.extend.backend import clear_backends


def restart(platforms, cpu_devices):
    clear_backends()
    jax.config.update("jax_platforms", platforms)
    jax.config.update("jax_num_cpu_devices", cpu_devices)


@pytest.fixture(scope="module")
def on_neuron():
    before = jax.config.jax_platforms, jax.config.jax_num_cpu_devices
    with pytest.MonkeyPatch.context() as settings:
        settings.setenv("OPENTRN_CACHE", "off")
        settings.setenv("OPENTRN_CHECK", "1")
        restart("neuron,cpu", 8)
        yield
    restart(*before)

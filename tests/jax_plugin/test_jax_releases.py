"""What newer releases of JAX bring, and what the user of an untested one is told."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax_platforms import agrees, python, rand

AS_A_LATER_RELEASE = """
import jax, jaxlib.version, pytest
jaxlib.version.__version_info__ = (0, 99, 0)
"""
ADVICE = r"not tested with JAX .*`pip install 'jax>="


@pytest.mark.usefixtures("on_neuron")
def test_powers_and_logarithms_of_two():
    agrees(lambda _: jax.jit(lambda x: (jnp.exp2(x), jnp.log2(x * x), jnp.exp2(x + 1j), jnp.log2(x + 1j)))(rand(37)))


@pytest.mark.usefixtures("on_neuron")
@pytest.mark.skipif(not hasattr(lax, "fma"), reason="JAX has it since 0.12")
def test_multiply_add():
    agrees(lambda _: jax.jit(lambda a, b: (lax.fma(a, b, -(a * b)) * 2**24, lax.fmuladd(a, b, a)))(*rand(2, 37)))


def test_an_untested_release_runs_with_a_warning_and_a_lost_hook_is_explained():
    script = f"""
import opentrn._stablehlo
with pytest.warns(UserWarning, match={ADVICE!r}):
    assert jax.numpy.arange(3).sum() == 3
opentrn._stablehlo._PASSES = "spmd-partitioner"
with pytest.raises(jax.errors.JaxRuntimeError, match={ADVICE + ".*no hook"!r}):
    jax.jit(lambda x: jax.debug.print("{{}}", x))(1)
"""
    python("-c", AS_A_LATER_RELEASE + script, JAX_PLATFORMS="neuron", OPENTRN_CACHE="off")


def test_a_part_that_has_moved_troubles_only_those_who_ask_for_the_platform():
    script = f"""
del jax._src.debugging.debug_print_lowering_rule
assert jax.numpy.arange(3).sum() == 3
with pytest.raises(RuntimeError, match={ADVICE + ".*debug_print_lowering_rule"!r}):
    jax.devices("neuron")
"""
    assert python("-c", AS_A_LATER_RELEASE + script).stderr == ""

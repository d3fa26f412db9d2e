"""A kernel inside a JAX or PyTorch graph is held to the same checks as one that is called alone."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

START = """
import numpy as np, opentrn, pytest
import nki, nki.language as nl
from nki_bench import sb
from sample_kernels import ONES, STEERED, fill, half, on_tile
uncleared = on_tile(lambda x: nl.add(sb(128, 4), x))
"""
CHECKS = """
with pytest.raises(Exception, match="uninitialized data reaches"):
    call(lambda x: uncleared(x + 1) * 2, ONES)
for kernel, good, bad in STEERED.values():
    step = compiled(lambda x, y: kernel(x * 2, y) * 2)
    assert np.isfinite(np.asarray(step(*map(array, (ONES, good.view(SIGNED.get(good.itemsize, good.dtype))))))).all()
    with pytest.raises(Exception, match="uninitialized data reaches"):
        np.asarray(step(*map(array, (ONES, bad.view(SIGNED.get(bad.itemsize, bad.dtype))))))
with pytest.warns(RuntimeWarning, match="never written"):
    y = call(lambda x: half(half(x + 1)[:, :2].repeat(*TWICE)) + 1, ONES)
assert (y[:, :2] == 3).all() and np.isnan(y[:, 2:]).all()
"""
CALL = """
SIGNED = {4: np.int32}
def call(function, *arguments):
    return np.asarray(compiled(function)(*map(array, arguments)))
"""
JAX = """
import jax
compiled, array, TWICE = jax.jit, jax.numpy.asarray, (2, 1)
for function in (fill, jax.jit(fill)):
    with pytest.raises(opentrn.InputError, match="a JAX array"):
        function(array(ONES), array(ONES))
"""
TORCH = """
import functools, torch
compiled, array, TWICE = functools.partial(torch.compile, backend="opentrn", fullgraph=True), torch.tensor, (1, 2)
for function in (fill, compiled(lambda a, b: fill(a, b))):
    function(x := array(ONES), x)
    assert x[0].tolist() == [7, 7, 9, 9]
for function in (lambda x: fill(x[:, :4], x[:, 2:6]), compiled(lambda x: fill(x[:, :4], x[:, 2:6]))):
    with pytest.raises(Exception, match="overlap in memory"):
        function(torch.ones(128, 8))
scale, width = 2.0, 4
configured = on_tile(lambda x: nl.multiply(x[:, :width], scale))
step = compiled(lambda x: configured(x + 1) + 1)
for scale in (2.0, 3.0, 2.0):
    assert (step(array(ONES)) == 2 * scale + 1).all()
width = 2
with pytest.raises(opentrn.InputError, match="has other results"):
    step(array(ONES))
"""
UNCHECKED = "assert np.isnan(call(lambda x: uncleared(x + 1) * 2, ONES)).all()"


@pytest.mark.parametrize(("check", "script"), [("", CHECKS), ("0", UNCHECKED)], ids=["default", "unchecked"])
@pytest.mark.parametrize(("framework", "setup"), [("jax", JAX), ("torch", TORCH)], ids=["jax", "torch"])
def test_a_kernel_in_a_graph(framework, setup, check, script):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    environment = os.environ | {"JAX_PLATFORMS": "neuron,cpu", "OPENTRN_CHECK": check}
    command = [sys.executable, "-c", START + setup + CALL + script]
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

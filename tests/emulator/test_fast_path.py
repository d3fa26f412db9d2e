"""The fast path through Python: against the reference loop, and in what it keeps from call to call."""

import resource
import subprocess
import sys

import numpy as np
import opentrn
import pytest

# A linear layer with PyTorch's layout, and then a softmax.
LAYER = """HloModule layer
sum {{ a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }}
ENTRY main {{
  x = {type}[{tokens},1100] parameter(0)
  w = {type}[700,1100] parameter(1)
  y = f32[{tokens},700] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
  e = f32[{tokens},700] exponential(y)
  zero = f32[] constant(0)
  s = f32[{tokens}] reduce(e, zero), dimensions={{1}}, to_apply=sum
  b = f32[{tokens},700] broadcast(s), dimensions={{0}}
  ROOT p = f32[{tokens},700] divide(e, b)
}}"""
COPY = """opentrn-asm 1
target trn2
input x uint8[{size}]
output y uint8[{size}]
queue q
block q 0 semaphore=s8
copy from=x(0)[{side}] to=y(0)[{side}]
engine sp
trigger queue=q
"""


@pytest.mark.parametrize("tokens", [1, 3, 300])
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_layer_has_the_bits_of_the_reference_loop(dtype, tokens, monkeypatch):
    graph = LAYER.format(type=dtype, tokens=tokens)
    fast = opentrn.compile(graph)
    monkeypatch.setenv("OPENTRN_FAST_PATH", "0")
    reference = opentrn.compile(graph)
    random = np.random.default_rng(0)
    x, w = ((random.standard_normal(spec.shape, np.float32) / 6).astype(spec.dtype) for spec in fast.inputs)
    [expected] = reference.run([x, w], threads=1).values()
    scores = np.exp(x.astype(np.float64) @ w.astype(np.float64).T)
    np.testing.assert_allclose(expected, scores / scores.sum(1, keepdims=True), rtol=1e-3)
    for threads in (1, 2, 7):
        [found] = fast.run([x, w], threads=threads).values()
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", [100_000, 5 << 20])
@pytest.mark.parametrize("setting", ["0", "1"])
def test_an_output_shows_nothing_of_the_one_whose_memory_it_has(setting, size, monkeypatch):
    monkeypatch.setenv("OPENTRN_FAST_PATH", setting)
    x = np.ones(size, np.uint8)
    whole, stripes = (opentrn.load(COPY.format(size=size, side=side).encode()) for side in (size, "10,50:1000"))
    address = whole.run([x])["y"].ctypes.data
    y = stripes.run([x])["y"]
    expected = np.full(size, 0xFF, np.uint8)
    expected[:50_000].reshape(50, 1000)[:, :10] = 1
    assert y.ctypes.data == address and np.array_equal(y, expected)


def test_a_warm_call_takes_no_new_pages():
    size = 40 << 20
    model, x = opentrn.load(COPY.format(size=size, side=size).encode()), np.ones(size, np.uint8)
    model.run([x], threads=1)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    model.run([x], threads=1)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 10, "the output has 20 huge pages"


def test_a_forked_child_gets_helpers_of_its_own():
    script = f"""
import os, numpy, opentrn
model = opentrn.load({COPY.format(size=8 << 20, side=8 << 20).encode()})
def run():
    outputs = model.run([numpy.ones(8 << 20, "u1")], threads=3)
    return outputs["y"].min(), outputs.report["threads"]["executed"], len(os.listdir("/proc/self/task"))
assert run()[:2] == (1, 3)
if os.fork() == 0:
    os._exit(run() != (1, 3, 3))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)

"""Trainium3's `activate2` and `exponential`, against NumPy."""

import re

import numpy as np
import pytest
from harness import opentrn
from workbench import BF16, Workbench, assert_bits, normal

TANH_GRAPH = """HloModule tables
ENTRY main {
  x = f32[128,8] parameter(0)
  ROOT y = f32[128,8] tanh(x)
}
"""


@pytest.fixture(scope="module")
def tanh(tmp_path_factory):
    """The line that declares a compiled program's tables, the id of tanh in them, and their files."""
    folder = tmp_path_factory.mktemp("tables")
    (folder / "tanh.hlo").write_text(TANH_GRAPH)
    opentrn("disasm", folder / "tanh.hlo", "--target", "trn3", "-o", folder / "text")
    text = "".join(path.read_text() for path in folder.glob("text/*.tasm"))
    line = re.search(r"activation_set .*", text)[0]
    return line, re.search(r"function=\w+", text)[0], list(folder.glob("text/*.activation0.*"))


def bench_with(tanh):
    bench = Workbench("trn3")
    bench.declare(tanh[0])
    bench.files += tanh[2]
    bench.do("act", f"load_named_tables set={tanh[0].split()[1]}")
    return bench


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_pair_of_operations_before_the_function(tanh, in_memory):
    bench, a = bench_with(tanh), normal(5, 127)
    x, tiles = bench.put(a), [bench.put(normal(5, 1, seed=seed, dtype=BF16)) for seed in (1, 2)]
    s, t = (tile.value.astype(float) for tile in tiles) if in_memory else (0.75, -1.5)
    scalars = f"scalar0={tiles[0].address} scalar1={tiles[1].address}" if in_memory else f"scalar0={s} scalar1={t}"
    arguments = {
        "op0=multiply op1=add": a * s + t,
        "op0=multiply op1=subtract": a * s - t,
        "op0=multiply op1=subtract reverse=both": t - a * s,
        "op0=multiply reverse=first": a * s,
        "op0=add": a + s,
        "op0=subtract": a - s,
        "op0=subtract reverse=first": s - a,
        "": a,
    }
    results = {ops: bench.empty(5, 127) for ops in arguments}
    for ops, y in results.items():
        bench.do("act", f"activate2 {y:dst} {x:src} {tanh[1]} {ops} {scalars} scalar_type=bf16 partitions=5")
    bench.run()
    for ops, y in results.items():
        np.testing.assert_allclose(y.value, np.tanh(arguments[ops]), atol=2e-6, err_msg=ops)


@pytest.mark.parametrize(
    ("op", "fold"),
    [
        ("add", lambda y: y.sum(1)),
        ("max", lambda y: y.max(1)),
        ("min", lambda y: y.min(1)),
        ("abs_max", lambda y: np.abs(y).max(1)),
        ("abs_min", lambda y: np.abs(y).min(1)),
    ],
)
@pytest.mark.parametrize("first", ["zero_add", "zero"])
def test_the_accumulator_folds_unrounded_results(tanh, op, fold, first):
    bench, a = bench_with(tanh), normal(128, 10) * 0.5
    x, y, total = bench.put(a), bench.empty(128, 10, BF16), bench.empty(128, 1)
    for start, length, command in ((0, 9, first), (9, 1, "add")):
        sides = f"{y.walk(length, start):dst} {x.walk(length, start):src}"
        bench.do("act", f"activate2 {sides} {tanh[1]} accumulate={command} reduce_op={op} partitions=128")
    bench.do("act", f"read_accumulator dst={total} dtype=f32 partitions=128")
    bench.run()
    exact = np.tanh(a.astype(float))
    np.testing.assert_allclose(y.value.astype(float), exact, rtol=2**-8)
    np.testing.assert_allclose(total.value[:, 0], fold(exact if first == "zero_add" else exact[:, 9:]), atol=5e-6)


def test_operations_that_the_activation_engine_lacks(tanh):
    bench = bench_with(tanh)
    x = bench.put(normal(1, 1))
    bench.do("act", f"activate2 {x:dst} {x:src} {tanh[1]} op0=add op1=multiply partitions=1")
    assert "cannot `add` and then `multiply`" in bench.run(1)


def test_the_exponential_is_within_two_ulp_everywhere():
    a = np.linspace(-110, 95, 128 * 4097, dtype=np.float32).reshape(128, -1)
    a[0, :7] = [0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38]
    bench = Workbench("trn3")
    x, y = bench.put(a), bench.empty(*a.shape)
    bench.do("dve", f"exponential {y:dst} {x:src} partitions=128")
    bench.run()
    with np.errstate(over="ignore"):
        expected = np.exp(a.astype(float)).astype(np.float32)
    assert_bits(y.value[0, :7], expected[0, :7])
    steps = y.value.view(np.int32).astype(int) - expected.view(np.int32)
    assert np.abs(steps[~np.isnan(a)]).max() <= 2


def test_a_softmax_in_pieces():
    bench, a = Workbench("trn3"), normal(33, 60, dtype=BF16) * BF16(8)
    largest = a.astype(np.float32).max(1, keepdims=True)
    x, shift, y = bench.put(a), bench.put(largest), bench.empty(33, 60, BF16)
    halfway, total = bench.empty(33, 1), bench.empty(33, 1)
    for start, command, result in ((0, "zero_add", None), (20, "add", halfway), (40, "load_add", total)):
        sides = f"{y.walk(20, start):dst} {x.walk(20, start):src} scalar0={shift.address}"
        loaded = f"scalar1={shift.address}" if command == "load_add" else ""
        bench.do("dve", f"exponential {sides} accumulate={command} {loaded} partitions=33")
        if result:
            bench.do("dve", f"read_vector_accumulator dst={result} dtype=f32 partitions=33")
    bench.run()
    exact = np.exp((a.astype(np.float32) - largest).astype(float))
    np.testing.assert_allclose(y.value.astype(float), exact, rtol=2**-8)
    np.testing.assert_allclose(halfway.value[:, 0], exact[:, :40].sum(1), rtol=1e-6)
    np.testing.assert_allclose(total.value[:, 0], largest[:, 0] + exact[:, 40:].sum(1), rtol=1e-6)

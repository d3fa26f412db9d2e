"""Compiled collectives beside other work: their values against NumPy, and how much of their time is hidden."""

import json

import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import opentrn as command

RANKS = 4
GROUPS = "replica_groups={{0,1,2,3}}"
SUM = "sum { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def module(body, header=f", replica_count={RANKS}"):
    return f"HloModule overlap{header}\n{SUM}\nENTRY main {{\n{body}\n}}\n"


def reduced_product(rows, depth, columns, scatters):
    collective = "reduce-scatter(y), dimensions={0}" if scatters else "all-reduce(y)"
    return f"""x = bf16[{rows},{depth}] parameter(0)
w = bf16[{depth},{columns}] parameter(1)
y = bf16[{rows},{columns}] dot(x, w), {DOT}
ROOT z = bf16[{rows // RANKS if scatters else rows},{columns}] {collective}, {GROUPS}, to_apply=sum"""


def product_of_gathered(rows, depth, columns):
    return f"""x = bf16[{rows // RANKS},{depth}] parameter(0)
w = bf16[{depth},{columns}] parameter(1)
y = bf16[{rows},{depth}] all-gather(x), dimensions={{0}}, {GROUPS}
ROOT z = bf16[{rows},{columns}] dot(y, w), {DOT}"""


def sharded_layers(rows, size, layers):
    """Each layer's weights are gathered just before their use, as FSDP writes it."""
    lines = [f"x0 = bf16[{rows},{size}] parameter(0)"]
    for n in range(layers):
        lines.append(f"s{n} = bf16[{size // RANKS},{size}] parameter({n + 1})")
        lines.append(f"w{n} = bf16[{size},{size}] all-gather(s{n}), dimensions={{0}}, {GROUPS}")
        lines.append(f"{'ROOT' * (n + 1 == layers)} x{n + 1} = bf16[{rows},{size}] dot(x{n}, w{n}), {DOT}")
    return "\n".join(lines)


def through_layers(rank, inputs):
    return np.linalg.multi_dot([inputs[rank][0], *map(np.concatenate, list(zip(*inputs, strict=True))[1:])])


def total(inputs):
    return sum(x @ w for x, w in inputs)


# The graph, and what a rank gets from the inputs of all.
CASES = {
    "all-reduce": (reduced_product(72, 130, 300, False), lambda _, inputs: total(inputs)),
    "reduce-scatter": (reduced_product(160, 40, 300, True), lambda rank, inputs: np.split(total(inputs), RANKS)[rank]),
    "all-gather": (
        product_of_gathered(288, 300, 70),
        lambda rank, inputs: np.concatenate([x for x, _ in inputs]) @ inputs[rank][1],
    ),
    "layers": (sharded_layers(40, 320, 4), through_layers),
}


@pytest.mark.parametrize(("lnc", "seed"), [(1, 2), (2, 0), (2, 1), (2, 2), (2, 5)])
@pytest.mark.parametrize("name", CASES)
def test_values_in_pieces(name, lnc, seed, monkeypatch):
    monkeypatch.setenv("OPENTRN_CHECK", "1")
    monkeypatch.setenv("NEURON_CC_FLAGS", f"--internal-split-seed={seed}")
    body, reference = CASES[name]
    model = opentrn.compile(module(body), lnc=lnc)
    random = np.random.default_rng(0)
    inputs = [[random.integers(-1, 2, spec.shape).astype(np.float32) for spec in model.inputs] for _ in range(RANKS)]

    def run(rank):
        given = zip(model.inputs, inputs[rank], strict=True)
        return model.run({spec.name: x.astype(ml_dtypes.bfloat16) for spec, x in given})["output0"]

    for rank, got in enumerate(opentrn.on_ranks(RANKS, run)):
        expected = reference(rank, inputs)
        np.testing.assert_allclose(got.astype(np.float32), expected, atol=0.01 * np.abs(expected).max())


def profile(folder, graph, lnc):
    (folder / "graph.hlo").write_text(graph)
    return json.loads(command("profile", folder / "graph.hlo", "--lnc", lnc, "--ranks", RANKS, "--json").stdout)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "body",
    [
        reduced_product(8192, 1024, 2048, False),
        reduced_product(4096, 1024, 4096, True),
        product_of_gathered(4096, 4096, 1024),
    ],
    ids=["all-reduce", "reduce-scatter", "all-gather"],
)
def test_pieces_hide_time_but_only_where_all_ranks_have_the_graph(body, lnc, tmp_path):
    whole, cut = (profile(tmp_path, graph, lnc) for graph in (module(body, header=""), module(body)))
    assert whole["collectives"][0]["count"] == 1 < cut["collectives"][0]["count"]
    assert cut["total_ns"] < whole["total_ns"] - 0.25 * whole["collectives"][0]["each_ns"]


@pytest.mark.parametrize("lnc", [1, 2])
def test_the_next_weights_are_gathered_beside_a_layer(lnc, tmp_path):
    one, six = (profile(tmp_path, module(sharded_layers(1024, 4096, layers)), lnc) for layers in (1, 6))
    assert six["total_ns"] < 6 * one["total_ns"] - 4 * one["collectives"][0]["each_ns"]

"""The HLO builder as Python reaches it, against NumPy."""

import numpy as np
import opentrn
import pytest
from opentrn._native import Graph

X = np.arange(12, dtype="f4").reshape(3, 4) - 5


def run(graph, results, *inputs):
    model = opentrn.compile(graph.text("built", results))
    outputs = model.run([x.reshape(spec.shape) for x, spec in zip(inputs, model.inputs, strict=True)])
    return [outputs[spec.name] for spec in model.outputs]


def test_formulas():
    graph = Graph()
    x = graph.parameter("f32", (3, 4))
    row = graph.constant("s32", [4], np.int32([1, 2, 3, 4]).tobytes())
    results = [
        (2 - x * row).where(x > 0, -1),
        x.transpose([1, 0]).slice(0, range(1, 4, 2)).pad([(1, 0, 1)], 7),
        x.reduce("maximum", [0]) + x.mean([1, 0]),
        graph.full(300, "u8", [2]),
        graph.emit("dot", "f32", None, x, x, lhs_contracting_dims=[1], rhs_contracting_dims=range(1, 2)),
    ]
    padded = np.full((2, 6), 7, "f4")
    padded[:, 1::2] = X.T[1::2]
    wanted = [np.where(X > 0, 2 - X * [1, 2, 3, 4], -1), padded, X.max(0)[None] + X.mean(), [44, 44], X @ X.T]
    assert [result.shape for result in results] == [np.shape(each) for each in wanted]
    for ours, theirs in zip(run(graph, results, X), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")
@pytest.mark.parametrize("rounds", [0, 3])
def test_loops_and_branches(rounds):
    graph = Graph()
    state = [graph.parameter("s32", ()), graph.parameter("f32", (3, 4))]
    _, doubled = graph.while_loop(lambda _, n, x: n > 0, lambda _, n, x: [n - 1, x * 2], state)
    branches = [lambda _, x: [x + 1], lambda inner, x: [inner.full(9, "f32", x.shape)]]
    (result,) = run(graph, graph.conditional(state[0] > 1, branches, [doubled]), np.int32([rounds]), X)
    np.testing.assert_array_equal(result, X * 8 + 1 if rounds else np.full_like(X, 9))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.reshape([5]), "12 elements"),
        (lambda x: x.transpose([2, 0]), "out of range"),
        (lambda x: x & x, "does not take f32"),
        (lambda x: x + Graph().parameter("f32", ()), "another computation"),
        (lambda x: x.graph.emit("negate", "f32", [3], x), r"should be f32\[3,4\]"),
        (lambda x: x.graph.emit("reverse", "f32", None, x), "needs the attribute `dimensions`"),
        (lambda x: x.graph.emit("reverse", "f32", None, x, dimensions="{0}"), "expected a list"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(mistake, message):
    graph = Graph()
    x = graph.parameter("f32", (3, 4))
    with pytest.raises(opentrn.InputError, match=message):
        mistake(x)
    np.testing.assert_array_equal(run(graph, [-x], X)[0], -X)

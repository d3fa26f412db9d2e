"""The vendor's custom calls and `rng`, compiled and evaluated, against JAX, NumPy and SciPy."""

import json

import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from graphs_on_ranks import compiled
from harness import opentrn
from opentrn import load
from workbench import normal


def outputs_of(folder, graph, *inputs):
    """What the compiled graph gives. The evaluator must give nearly the same."""
    neff, hlo = compiled(folder, graph)
    np.savez(folder / "in.npz", **{f"input{n}": x for n, x in enumerate(inputs)})
    given = ["-i", folder / "in.npz"] if inputs else []
    opentrn("run", neff, *given, "-o", folder / "out.npz")
    assert json.loads(opentrn("verify", neff, "--hlo", hlo, *given, "--tolerance", 1e-4, "--json").stdout)["outputs"]
    results = np.load(folder / "out.npz")
    return [results[f"output{n}"] for n in range(len(results))]


def call(folder, target, inputs, shape, config=""):
    parameters = [f"x{n} = f32{list(x.shape)} parameter({n})" for n, x in enumerate(inputs)]
    operands = ", ".join(f"x{n}" for n in range(len(inputs)))
    line = f'y = f32{list(shape)} custom-call({operands}), custom_call_target="{target}", backend_config="{config}"'
    return outputs_of(folder, "\n".join(["e {", *parameters, line, "}"]), *inputs)[0]


def slope(function):
    return jax.vmap(jax.grad(function))


@pytest.mark.parametrize(
    ("target", "function"),
    [
        ("AwsNeuronGeluApprxTanh", lambda x: jax.nn.gelu(x, approximate=True)),
        ("AwsNeuronGeluBackward", slope(lambda x: jax.nn.gelu(x, approximate=False))),
        ("AwsNeuronSiluBackward", slope(jax.nn.silu)),
    ],
)
def test_activations(tmp_path, target, function):
    x = np.concatenate([np.linspace(-12, 12, 1001), [0, 1e-30, -100, 100]]).astype(np.float32)
    np.testing.assert_allclose(call(tmp_path, target, [x], x.shape), function(x), 1e-4, 2e-5)
    far = np.float32([-3e38, -1e15, 1e15, 3e38])
    limits = np.maximum(far, 0) if target.endswith("Tanh") else far > 0
    np.testing.assert_allclose(call(tmp_path, target, [far], far.shape), limits, 1e-6, 1e-6)


@pytest.mark.parametrize("dimension", [0, 1, -1])
def test_the_gradient_of_softmax(tmp_path, dimension):
    x, dy = normal(3, 130, 7), normal(3, 130, 7, seed=1)
    y, backward = jax.vjp(lambda x: jax.nn.softmax(x, dimension), x)
    result = call(tmp_path, "AwsNeuronSoftmaxBackward", [dy, np.asarray(y)], x.shape, dimension)
    np.testing.assert_allclose(result, backward(dy)[0], 1e-4, 1e-6)


def places(config, old, new):
    """Where each pixel lies in the original, as TensorFlow's documentation of `align_corners` has it."""
    at = np.arange(new)
    if config == "10":
        return at * (old - 1) / max(new - 1, 1)
    return (at + 0.5) * old / new - 0.5 if config == "01" else at * old / new


@pytest.mark.parametrize("config", ["00", "10", "01"])
@pytest.mark.parametrize("size", [(10, 14), (13, 3), (1, 7)])
def test_resizing(tmp_path, config, size):
    x, shape = normal(2, 5, 7, 3), (2, *size, 3)
    rows, columns = places(config, 5, size[0]), places(config, 7, size[1])
    quoted = f'\\"{config}\\"'
    grid = np.meshgrid(range(2), rows, columns, range(3), indexing="ij")
    expected = scipy.ndimage.map_coordinates(x, grid, order=1, mode="nearest")
    np.testing.assert_allclose(call(tmp_path, "ResizeBilinear", [x], shape, quoted), expected, 1e-5, 1e-6)

    nearest = [np.floor(at + (0 if config == "00" else 0.5)).astype(int) for at in (rows, columns)]
    expected, backward = jax.vjp(lambda x: x[:, nearest[0]][:, :, nearest[1]], jax.numpy.asarray(x))
    np.testing.assert_array_equal(call(tmp_path, "ResizeNearest", [x], shape, quoted), expected)
    dy = normal(*shape, seed=1)
    result = call(tmp_path, "ResizeNearestGrad", [dy], x.shape, quoted)
    np.testing.assert_allclose(result, backward(dy)[0], 1e-5, 1e-5)


def test_half_pixel_centres_are_those_of_jax(tmp_path):
    x, shape = normal(1, 5, 7, 2), (1, 12, 4, 2)
    expected = jax.image.resize(x, shape, "linear", antialias=False)
    np.testing.assert_allclose(call(tmp_path, "ResizeBilinear", [x], shape, "01"), expected, 1e-5, 1e-6)


def test_markers_hints_and_prints_change_nothing(tmp_path):
    targets = [f"AwsNeuronModuleMarker{edge}-{way}" for edge in ("Start", "End") for way in ("Forward", "Backward")]
    targets += ["NeuronBoundaryMarker-Start", "NeuronBoundaryMarker-End", "AwsNeuronLNCShardingConstraint"]
    lines = [f'v{n + 1} = (f32[3], s32[2]) custom-call(v{n}), custom_call_target="{t}"' for n, t in enumerate(targets)]
    graph = f"""e {{ x = f32[3] parameter(0)  n = s32[2] parameter(1)
      v0 = (f32[3], s32[2]) custom-call(x, n), custom_call_target="{targets[0]}"  {" ".join(lines)}
      t = token[] custom-call(x), custom_call_target="AwsNeuronDevicePrint", custom_call_has_side_effect=true
      ROOT r = (f32[3], s32[2]) add-dependency(v{len(targets)}, t) }}"""
    inputs = normal(3), np.int32([7, -(2**31)])
    for result, given in zip(outputs_of(tmp_path, graph, *inputs), inputs, strict=True):
        np.testing.assert_array_equal(result, given)


@pytest.mark.parametrize("target", ["AwsNeuronCustomNativeKernel", "AwsNeuronDropoutMaskV1", "AwsNeuronIntMatmult"])
def test_calls_with_no_public_meaning_are_not_supported(tmp_path, target):
    graph = f'e {{ x = f32[3] parameter(0)  y = f32[3] custom-call(x), custom_call_target="{target}" }}'
    (tmp_path / "x.hlo").write_text(graph)
    assert target in opentrn("compile", tmp_path / "x.hlo", "--output", tmp_path / "x.neff", status=3).stderr


def drawn(folder, element, a, b, distribution):
    """Two draws, as f32."""
    draw = f"{element}[129,157] rng(a, b), distribution=rng_{distribution}"
    graph = f"""e {{ a = {element}[] constant({a})  b = {element}[] constant({b})  x = {draw}  y = {draw}
      u = f32[129,157] convert(x)  v = f32[129,157] convert(y)  r = (f32[129,157], f32[129,157]) tuple(u, v) }}"""
    first, second = (each.ravel() for each in outputs_of(folder, graph))
    for one, other in [(first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.03
    return first


def test_rng_of_floats(tmp_path):
    assert scipy.stats.kstest(drawn(tmp_path, "f32", -2, 5, "uniform"), "uniform", (-2, 7)).pvalue > 1e-3
    assert scipy.stats.kstest(drawn(tmp_path, "f32", 3, 0.5, "normal"), "norm", (3, 0.5)).pvalue > 1e-3


@pytest.mark.parametrize(("element", "low", "high"), [("bf16", 128, 131), ("f16", 1024, 1028)])
def test_rng_never_rounds_to_its_upper_bound(tmp_path, element, low, high):
    assert set(drawn(tmp_path, element, low, high, "uniform")) == set(range(low, high))


@pytest.mark.parametrize(("element", "low", "high"), [("s8", -128, 127), ("u32", 3, 10), ("s64", -20, 11)])
def test_rng_of_integers(tmp_path, element, low, high):
    values, counts = np.unique(drawn(tmp_path, element, low, high, "uniform"), return_counts=True)
    assert values.tolist() == list(range(low, high)) and scipy.stats.chisquare(counts).pvalue > 1e-3


def test_rng_draws_anew_in_each_execution(tmp_path):
    graph = "e { a = f32[] constant(0)  b = f32[] constant(1)  x = f32[4000] rng(a, b), distribution=rng_uniform }"
    model = load(compiled(tmp_path, graph)[0])
    draws = [model.run({})["output0"] for _ in range(3)]
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.08


def test_rng_draws_anew_in_each_round_of_a_loop(tmp_path):
    graph = """more { s = (s32[], f32[2000]) parameter(0)  n = s32[] get-tuple-element(s), index=0
        k = s32[] constant(100)  ROOT c = pred[] compare(n, k), direction=LT }
      turn { s = (s32[], f32[2000]) parameter(0)  n = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
        x = f32[2000] get-tuple-element(s), index=1  m = s32[] add(n, one)  a = f32[] constant(0)  b = f32[] constant(1)
        y = f32[2000] rng(a, b), distribution=rng_normal  z = f32[2000] add(x, y)  r = (s32[], f32[2000]) tuple(m, z) }
      ENTRY e { x = f32[2000] parameter(0)  zero = s32[] constant(0)  s = (s32[], f32[2000]) tuple(zero, x)
        w = (s32[], f32[2000]) while(s), condition=more, body=turn  r = f32[2000] get-tuple-element(w), index=1 }"""
    [walk] = outputs_of(tmp_path, graph, np.zeros(2000, np.float32))
    assert walk.std() == pytest.approx(10, rel=0.05)

"""`verify`, on NEFFs that are right, that come from another graph, and that were tampered with."""

import json
import subprocess

import numpy as np
import pytest
from harness import COMMAND, members, opentrn, pack

GRAPH = """HloModule m
scaled {
  v = f32[5,129] parameter(0)
  twice = f32[5,129] add(v, v)
  grown = f32[5,129] exponential(twice), metadata={source_file="model.py" source_line=7}
  ROOT turned = f32[5,129] reverse(grown), dimensions={1}
}
ENTRY main {
  x = f32[5,129] parameter(0)
  y = f32[5,129] parameter(1)
  w = f32[129,127] parameter(2)
  n = s64[3] parameter(3)
  product = f32[5,129] multiply(x, y)
  mixed = f32[5,129] maximum(product, x)
  called = f32[5,129] call(mixed), to_apply=scaled
  projected = f32[5,127] dot(called, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  negated = s64[3] negate(n)
  ROOT all = (f32[5,127], s64[3]) tuple(projected, negated)
}
"""


def compiled(folder, graph=GRAPH, *flags):
    (folder / "source.hlo").write_text(graph)
    opentrn("compile", folder / "source.hlo", "--output", folder / "m.neff", *flags)
    return folder / "m.neff"


def verify(neff, *options, graph=GRAPH, status=0):
    neff.with_suffix(".hlo").write_text(graph)
    return opentrn("verify", neff, "--hlo", neff.with_suffix(".hlo"), *options, status=status)


def verdict(neff, *options, **more):
    return json.loads(verify(neff, "--json", *options, **more).stdout)


def test_the_error_is_the_one_that_numpy_finds(tmp_path):
    rng, neff = np.random.default_rng(0), compiled(tmp_path, GRAPH, "--auto-cast", "matmult")
    x, y, w = (rng.standard_normal(shape, np.float32) for shape in [(5, 129), (5, 129), (129, 127)])
    np.savez(tmp_path / "in.npz", input0=x, input1=y, input2=w, input3=np.array([1 << 40, -1, 0]).view(np.int32))
    opentrn("run", neff, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    expected = np.exp(2.0 * np.maximum(x * y, x))[:, ::-1].astype(np.float64) @ w
    error = np.linalg.norm(np.load(tmp_path / "out.npz")["output0"] - expected) / np.linalg.norm(expected)
    floats, integers = verdict(neff, "-i", tmp_path / "in.npz")["outputs"]
    assert floats["error"] == pytest.approx(error, rel=0.01) and error > 1e-3
    assert error < floats["tolerance"] < 10 * error
    assert (integers["error"], integers["tolerance"], integers["matches"]) == (0, 0, True)
    assert "MISMATCH output0" in verify(neff, "-i", tmp_path / "in.npz", "--tolerance", error / 2, status=1).stdout


def test_fp32_gets_no_allowance_for_bf16(tmp_path):
    assert verdict(compiled(tmp_path))["outputs"][0]["tolerance"] == 1e-3


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("maximum(", "minimum(", "mixed"), ("exponential(", "tanh(", "grown"), ("negate(", "not(", "negated")],
)
def test_a_neff_of_another_graph_diverges_where_the_graphs_do(tmp_path, old, new, name):
    found = verdict(compiled(tmp_path, GRAPH.replace(old, new)), status=1)["first_divergence"]
    assert (found["name"], found["is_current"]) == (name, False)


def test_a_changed_instruction_is_traced_to_its_operation(tmp_path):
    neff = compiled(tmp_path)
    files = members(neff)
    for name in ("sg00/DVE.bin", "sg00/Pool.bin"):
        slots = np.frombuffer(files[name], np.uint8).reshape(-1, 64).copy()
        # Byte 14 of a tensor_tensor is its operation: multiply becomes add.
        slots[(slots[:, 0] == 0x41) & (slots[:, 14] == 6), 14] = 4
        files[name] = slots.tobytes()
    neff.write_bytes(pack(files.items()))
    assert "first operation that diverges is product = f32[5,129] multiply(" in verify(neff, status=1).stderr


def test_an_inexact_operation_is_found_inside_a_call(tmp_path):
    message = verify(compiled(tmp_path), "--tolerance", 0, status=1).stderr
    assert "diverges is grown = f32[5,129] exponential(" in message and "model.py:7" in message


def test_a_graph_that_does_not_fit_is_bad_input(tmp_path):
    neff = compiled(tmp_path)
    assert '"input3" is int32[6], but s64[4]' in verify(neff, graph=GRAPH.replace("[3]", "[4]"), status=2).stderr
    assert "m.hlo: malformed HLO" in verify(neff, graph="HloModule m\nENTRY {", status=2).stderr
    assert "expected a number" in verify(neff, "--tolerance", "nan", status=2).stderr


def graph_of(body, **inputs):
    """`@` stands for the first input's shape, and `add` is a reducer of its type."""
    shape = next(iter(inputs.values()))
    scalar = shape.split("[")[0] + "[]"
    reducer = f"add {{ a = {scalar} parameter(0) b = {scalar} parameter(1) ROOT c = {scalar} add(a, b) }}\n"
    parameters = "".join(f"{name} = {kind} parameter({n})\n" for n, (name, kind) in enumerate(inputs.items()))
    return f"HloModule m\n{reducer}ENTRY e {{\n{parameters}{body.replace('@', shape)}\n}}"


def splat(name, value, kind="f32"):
    return f"{name}_ = {kind}[] constant({value})\n{name} = @ broadcast({name}_), dimensions={{}}\n"


DOT = "dot({}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}\n".format
ROWS = "offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,8}\n"
PADDED = "z = s32[] constant(0)\nv = s32[9,2] pad(i, z), padding=0_0x1_0\n"
ELEMENTS = "offset_dims={}, collapsed_slice_dims={0,1}, start_index_map={0,1}, index_vector_dim=1, slice_sizes={1,1}"


def poked(kind, source):
    return f"z = {kind}[1,1] constant({{{{0}}}})\ni = s32[] constant(7)\nr = @ dynamic-update-slice({source}, z, i, i)"


@pytest.mark.parametrize(
    ("right", "wrong", "inputs"),
    [
        ("r = @ copy(x)", "r = @ abs(x)", {"x": "f32[]"}),
        ("r = @ copy(x)", "r = @ abs(x)", {"x": "bf16[2]"}),
        ("r = @ copy(x)", "r = @ abs(x)", {"x": "s32[40]"}),
        ("r = @ copy(x)", "r = @ multiply(x, x)", {"x": "u8[40]"}),
        ("r = @ copy(x)", splat("six", 6) + "r = @ minimum(x, six)", {"x": "f32[999]"}),
        ("r = @ add(x, x)", splat("top", 100) + "a = @ add(x, x)\nr = @ minimum(a, top)", {"x": "f32[999]"}),
        ("r = @ copy(x)", "n = s8[40] convert(x)\nr = @ convert(n)", {"x": "s32[40]"}),
        *[("r = @ copy(x)", poked(kind, "x"), {"x": f"{kind}[2048,1024]"}) for kind in ("f32", "bf16", "f16")],
        (
            "r = @ " + DOT("x, w"),
            "d = @ " + DOT("x, w") + poked("f32", "d"),
            {"x": "f32[8192,128]", "w": "f32[128,128]"},
        ),
        ("r = @ log(x)", "r = @ sqrt(x)", {"x": "f32[99]"}),
        # Only a large index tells them apart.
        (
            "r = f32[9,8] gather(x, i), " + ROWS,
            "s = f32[500,8] slice(x), slice={[0:500], [0:8]}\nr = f32[9,8] gather(s, i), " + ROWS,
            {"x": "f32[1000,8]", "i": "s32[9]"},
        ),
        # torch-xla pads an index into a vector, whose other part has no room to vary.
        (
            PADDED + "r = f32[9] gather(x, v), " + ELEMENTS,
            PADDED + "s = f32[1,8] slice(x), slice={[0:1], [0:8]}\nr = f32[9] gather(s, v), " + ELEMENTS,
            {"x": "f32[1,80]", "i": "s32[9,1]"},
        ),
        # The mask is so large that the L2 error sees nothing else.
        (
            splat("low", -1e9) + "r = @ select(p, x, low)",
            splat("low", -1e9) + "n = @ negate(x)\nr = @ select(p, n, low)",
            {"x": "f32[999]", "p": "pred[999]"},
        ),
    ],
)
def test_made_up_inputs_tell_a_wrong_neff_from_a_right_one(tmp_path, right, wrong, inputs):
    graph = graph_of(right, **inputs)
    verify(compiled(tmp_path, graph), graph=graph)
    verify(compiled(tmp_path, graph_of(wrong, **inputs)), graph=graph, status=1)


def test_integers_that_rounding_may_move_still_have_a_worst_element(tmp_path):
    body = splat("k", 20) + "t = @ tanh(x)\nm = @ multiply(t, k)\nq = s32[512,512] convert(m)\n"
    graph = graph_of(body, x="f32[512,512]")
    verify(compiled(tmp_path, graph), graph=graph)
    wrong = graph_of(body + poked("s32", "q").replace("@", "s32[512,512]").replace("{0}", "{25}"), x="f32[512,512]")
    (output,) = verdict(compiled(tmp_path, wrong), graph=graph, status=1)["outputs"]
    assert output["error"] <= output["tolerance"] and output["worst"]["index"] == [7, 7]


def deep(layers):
    steps = (f"d{n} = @ {DOT(f'h{n}, w')}h{n + 1} = @ add(d{n}, x)\n" for n in range(layers))
    return "h0 = @ copy(x)\n" + "".join(steps)


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("n = @ negate(x)\nl = @ log(n)\nr = @ multiply(l, y)", {"x": "f32[99]", "y": "f32[99]"}),
        (splat("one", 1) + "c = @ subtract(one, x)\na = @ log(c)\nb = @ log(x)\nr = @ add(a, b)", {"x": "f32[99]"}),
        ("r = @ atanh(x)", {"x": "f32[99]"}),
        ("r = @ power(x, y)", {"x": "f32[99]", "y": "f32[99]"}),
        ("e = @ broadcast(p), dimensions={}\nr = @ power(x, e)", {"x": "f32[99]", "p": "f32[]"}),
        ("r = @ divide(x, y)", {"x": "s32[999]", "y": "s32[999]"}),
        ("r = @ cholesky(x), lower=true", {"x": "f32[16,16]"}),
        (
            "r = @ batch-norm-inference(x, g, g, g, v), epsilon=0.001, feature_index=1",
            {"x": "f32[4,9]", "g": "f32[9]", "v": "f32[9]"},
        ),
        (
            "d = @ broadcast(b), dimensions={}\nold = @ multiply(v, d)\nh = @ multiply(g, d)\nnew = @ multiply(h, g)\n"
            "s = @ add(old, new)\nroot = @ sqrt(s)\nr = @ divide(g, root)",
            {"v": "bf16[99]", "g": "bf16[99]", "b": "bf16[]"},
        ),
        (deep(8), {"x": "f16[8,256]", "w": "f16[256,256]"}),
    ],
)
@pytest.mark.parametrize("seed", [0, 1])
def test_made_up_inputs_keep_a_graph_finite(tmp_path, body, inputs, seed):
    """A last step would turn a single NaN or infinity into a blank output."""
    shape = next(iter(inputs.values()))
    last = body.strip().splitlines()[-1].split()[0]
    scalar = shape.split("[")[0] + "[]"
    dimensions = ",".join(map(str, range(shape.count(",") + 1)))
    total = f"\nzero = {scalar} constant(0)\nsize = @ abs({last})\n"
    total += f"total = {scalar} reduce(size, zero), dimensions={{{dimensions}}}, to_apply=add"
    graph = graph_of(body + total, **inputs)
    verify(compiled(tmp_path, graph), "--seed", seed, graph=graph)


def test_a_square_under_a_root_leaves_its_input_signed(tmp_path):
    norm = "a = @ copy(x)\ns = @ multiply(a, x)\nn = @ rsqrt(s)\n"
    neff = compiled(tmp_path, graph_of(norm + "b = @ abs(x)\nr = @ multiply(b, n)", x="f32[99]"))
    verify(neff, graph=graph_of(norm + "r = @ multiply(x, n)", x="f32[99]"), status=1)


@pytest.mark.parametrize(
    ("body", "blank"),
    [
        ("a = @ abs(x)\nn = @ negate(a)\nr = @ log(n)", "not_finite"),
        ("a = @ abs(x)\nn = @ negate(a)\nl = @ log(n)\nr = (@, @) tuple(l, a)", "not_finite"),
        (splat("r", "nan"), "not_finite"),
        (splat("z", 0) + "a = @ abs(x)\nr = @ divide(a, z)", "not_finite"),
        (splat("z", 0) + "a = @ abs(x)\nr = @ minimum(a, z)", "all_zeros"),
        (splat("k", 100) + "a = @ add(x, k)\nr = @ tanh(a)", "all_ones"),
        (splat("k", 100) + "r = pred[99] compare(x, k), direction=LT", "all_ones"),
    ],
)
def test_a_comparison_that_shows_nothing_is_no_pass(tmp_path, body, blank):
    graph = graph_of(body, x="f32[99]")
    neff = compiled(tmp_path, graph)
    found = verdict(neff, graph=graph, status=2)
    assert (found["matches"], found["unproven"], found["outputs"][0]["blank"]) == (False, 0, blank)
    assert "shows nothing of output0" in verify(neff, graph=graph, status=2).stderr


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("last", ["r = @ copy(k)", "m = @ clamp(k, x, k)\nr = (@, @) tuple(m, x)"])
def test_zeros_and_ones_pass_where_they_are_constant_or_not_alone(tmp_path, value, last):
    graph = graph_of(splat("k", value) + last, x="f32[99]")
    verify(compiled(tmp_path, graph), graph=graph)


def test_inputs_that_show_nothing_by_chance_are_drawn_again(tmp_path):
    """The result is zero for half of all draws, so one seed in eight fails three times, and one in two fails once."""
    body = "s = f32[1] slice(x), slice={[5:6]}\nz = f32[1] constant({0})\nr = f32[1] maximum(s, z)"
    neff = compiled(tmp_path, graph_of(body, x="f32[9]"))
    runs = [[*COMMAND, "verify", neff, "--hlo", tmp_path / "source.hlo", f"--seed={seed}"] for seed in range(40)]
    statuses = [subprocess.run(run, capture_output=True, check=False).returncode for run in runs]
    assert set(statuses) <= {0, 2} and statuses.count(0) >= 29

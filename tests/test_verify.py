"""`verify`, on NEFFs that are right, that come from another graph, and that were tampered with."""

import json

import numpy as np
import pytest
from harness import members, opentrn, pack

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

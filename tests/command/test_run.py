"""`run`: the examples against NumPy, the report, and faults of the program."""

import hashlib
import json
import platform

import ml_dtypes
import numpy as np
import pytest
from harness import EXAMPLES, opentrn
from safetensors.numpy import load_file, save_file

ADD = EXAMPLES / "vector_add.tasm"
ABSENT_SIMD = "avx2" if platform.machine() in ("aarch64", "arm64") else "neon"
RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 128, 512), np.float32)
LEFT, RIGHT = (RNG.standard_normal((256, n)).astype(ml_dtypes.bfloat16) for n in (128, 512))
CASES = {
    "vector_add": ({"a": A, "b": B}, "sum", A + B, 0),
    "matmul": ({"a": LEFT, "b": RIGHT}, "c", LEFT.astype(np.float64).T @ RIGHT.astype(np.float64), 3e-5),
    "all_reduce": ({"x": A[:2].ravel()}, "sum", A[:2].ravel(), 0),
    "two_cores": ({"x": np.stack([A, B])}, "y", A * A + B * B, 0),
}


def run(tmp_path, program, inputs, *options):
    save_file(inputs, tmp_path / "in.safetensors")
    opentrn("run", program, "-i", tmp_path / "in.safetensors", "-o", tmp_path / "out.safetensors", *options)
    return load_file(tmp_path / "out.safetensors")


def changed(tmp_path, old, new):
    assert old in ADD.read_text()
    (tmp_path / "p.tasm").write_text(ADD.read_text().replace(old, new))
    return tmp_path / "p.tasm"


@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.tasm")))
def test_an_example_matches_numpy_with_the_same_bits_on_every_path(tmp_path, example):
    inputs, name, expected, tolerance = CASES[example]
    first = run(tmp_path, EXAMPLES / f"{example}.tasm", inputs)[name]
    np.testing.assert_allclose(first, expected, rtol=0, atol=tolerance)
    opentrn("asm", EXAMPLES / f"{example}.tasm", "--output", tmp_path / "p.neff")
    paths = [("--simd", level) for level in ("portable", "avx2", "avx512", "neon")]
    paths += [("--threads", n) for n in (1, 2, 5)] + [("--schedule-seed", seed) for seed in range(8)]
    for options in paths:
        assert run(tmp_path, tmp_path / "p.neff", inputs, *options)[name].tobytes() == first.tobytes(), options


def test_without_a_destination_the_first_values_are_printed(tmp_path):
    np.savez(tmp_path / "in.npz", a=np.full_like(A, 1.5), b=np.full_like(A, -4))
    assert opentrn("run", ADD, "-i", tmp_path / "in.npz").stdout == f"sum float32[128, 512] = {'-2.5, ' * 6}...\n"


def test_an_aliased_output_starts_as_its_input_and_the_file_stays(tmp_path):
    program = changed(tmp_path, "output sum float32[128,512]", "output sum float32[128,512] alias=a")
    program.write_text(
        program.read_text().replace("[2048,128:0x40000] to=sum(0)[2048,128:2048]", "[2048] to=sum(0)[2048]")
    )
    np.testing.assert_array_equal(run(tmp_path, program, {"a": A, "b": B})["sum"], np.vstack([A[0] + B[0], A[1:]]))
    np.testing.assert_array_equal(load_file(tmp_path / "in.safetensors")["a"], A)


def test_the_report(tmp_path):
    opentrn("asm", ADD, "--output", tmp_path / "p.neff")
    options = ["--simd", "portable", "--threads", 1, "--schedule-seed", 7, "--strict"]
    opentrn("run", tmp_path / "p.neff", "--random-inputs", "--report", tmp_path / "r.json", *options)
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["program"]["digest"] == hashlib.md5((tmp_path / "p.neff").read_bytes()[1024:]).hexdigest()
    assert report["simd"] == {"requested": "portable", "selected": "portable", "executed": "portable"}
    assert report["threads"] == {"requested": 1, "selected": 1, "executed": 1}
    assert (report["report_version"], report["chip"], report["instructions"], report["fallbacks"]) == (1, "trn2", 4, [])
    assert report["evidence"]["weakest"] == report["evidence"]["rules"][0]["evidence"] != "inferred"


def test_a_fallback_is_reported_and_strict_refuses_it(tmp_path):
    command = ["run", ADD, "--random-inputs", "--simd", ABSENT_SIMD, "--report", tmp_path / "r.json"]
    assert f"lacks {ABSENT_SIMD}" in opentrn(*command, "--strict", status=3).stderr
    assert f"warning: this CPU lacks {ABSENT_SIMD}" in opentrn(*command).stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["simd"]["requested"] == ABSENT_SIMD != report["simd"]["executed"]
    assert [fallback["what"] for fallback in report["fallbacks"]] == ["simd"]


def test_strict_refuses_an_inferred_rule(tmp_path):
    program = changed(tmp_path, "dst_type=f32", "dst_type=f32r")
    opentrn("run", program, "--random-inputs")
    assert "only inferred" in opentrn("run", program, "--random-inputs", "--strict", status=3).stderr


@pytest.mark.parametrize(
    ("old", "new", "options", "status", "words"),
    [
        ("wait=s8>=16", "wait=s8>=17", [], 1, ["deadlock", "dve", "tensor_tensor", "17", "16", "sp", "trigger"]),
        ("from=b(0)", "from=b(4)", [], 1, ["out of bounds", "trigger", '"b"']),
        ("trn2", "trn2", ["--max-steps", 2], 1, ["2"]),
        ("nop wait=s9>=16", "raw ff" + "00" * 63, [], 3, ["0xff", "not supported"]),
    ],
)
def test_a_stop_says_whose_fault_it_is_and_writes_nothing(tmp_path, old, new, options, status, words):
    program = changed(tmp_path, old, new)
    done = opentrn("run", program, "--random-inputs", "--outputs", tmp_path / "out.npz", *options, status=status)
    message = done.stderr.replace(str(program), "").lower()
    assert [word for word in words if word not in message] == [], message
    assert list(tmp_path.iterdir()) == [program]

"""Inputs that do not fit, and destinations that must be refused."""

import os
import zipfile

import ml_dtypes
import numpy as np
import pytest
from harness import EXAMPLES, copying_program, opentrn
from safetensors.numpy import save_file

ADD = EXAMPLES / "vector_add.tasm"
GOOD = np.ones((128, 512), np.float32)


def refusal(program, inputs):
    outputs = inputs.parent / "out.safetensors"
    message = opentrn("run", program, "--inputs", inputs, "--outputs", outputs, status=2).stderr
    assert message.startswith(f"error: {inputs}") and not outputs.exists()
    return message


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a": GOOD}, '"b" (float32[128, 512]) is missing\n'),
        ({"a": GOOD, "b": GOOD, "c": GOOD}, '"c" is not an input of this program'),
        ({"a": GOOD, "B": GOOD}, 'is missing; the file has "B", which is close'),
        ({"a": GOOD, "weights": GOOD}, 'is missing\n  "weights" is not an input'),
        ({"a": GOOD, "b": GOOD[:5]}, '"b" is float32[5, 512], but must be float32[128, 512]\n'),
        ({"a": GOOD, "b": GOOD.ravel()}, "it has as many elements, so reshape it"),
        ({"a": GOOD, "b": GOOD.T.copy()}, "transpose or reshape it"),
        ({"a": GOOD, "b": GOOD.astype(np.float64)}, "convert it with .astype(float32)"),
        ({"a": GOOD, "b": GOOD.astype(np.int32)}, "convert it with .astype(float32)"),
        ({f"t{n}": GOOD[0] for n in range(30)}, "and 22 more"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, tensors, message):
    save_file(tensors, tmp_path / "in.safetensors")
    assert message in refusal(ADD, tmp_path / "in.safetensors")


@pytest.mark.parametrize(
    ("declared", "name", "given", "message"),
    [
        (np.float32, "input_0", np.ones(4, np.float32), 'the file has "input_0"'),
        (np.float32, "inptu0", np.ones(4, np.float32), 'the file has "inptu0"'),
        (np.int32, "input0", np.ones(2, np.int64), "64-bit integers as pairs"),
        (np.uint8, "input0", np.ones(4, bool), ".astype(uint8)"),
        (ml_dtypes.bfloat16, "input0", np.ones(4, np.uint16), ".view(bfloat16)"),
        (np.float16, "input0", np.ones(4, ml_dtypes.bfloat16), "is void16[4], but must be float16[4]"),
        (np.float32, "input0", np.array([1, "x", None, 2], object), "not an integer or a float"),
    ],
)
def test_hints(tmp_path, declared, name, given, message):
    np.savez(tmp_path / "in.npz", **{name: given})
    assert message in refusal(copying_program(tmp_path, declared, [4], source="input0"), tmp_path / "in.npz")


def test_damaged_files(tmp_path):
    save_file({"a": GOOD, "b": GOOD}, tmp_path / "in.safetensors")
    np.savez_compressed(tmp_path / "in.npz", a=GOOD, b=GOOD)
    for path in (tmp_path / "in.safetensors", tmp_path / "in.npz"):
        whole = path.read_bytes()
        for length in (20, len(whole) - 30):
            path.write_bytes(whole[:length])
            assert "truncated" in refusal(ADD, path)
    path.write_text("a,b\n1,2\n")
    assert "not a .safetensors, .npz or .npy file" in refusal(ADD, path)
    assert "No such file" in refusal(ADD, tmp_path / "absent.npz")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(ADD, tmp_path / "pipe")


def test_an_absurd_shape_is_refused_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 50,)})
    assert "but must be float32[4]" in refusal(copying_program(tmp_path, np.float32, [4]), tmp_path / "in.npz")


def test_no_input_is_overwritten(tmp_path):
    program, inputs, folder = copying_program(tmp_path, np.float32, [4]), tmp_path / "in.npz", tmp_path / "in"
    np.savez(inputs, x=np.ones(4, np.float32))
    folder.mkdir()
    np.save(folder / "x.npy", np.ones(4, np.float32))
    (tmp_path / "link.npz").symlink_to(inputs)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for source, flag, target in [
        (inputs, "--outputs", inputs),
        (inputs, "--outputs", tmp_path / "link.npz"),
        (inputs, "--report", folder / ".." / "in.npz"),
        (inputs, "--report", program),
        (folder, "--outputs", folder),
        (folder, "--outputs", folder / "x.npy"),
    ]:
        assert "never overwritten" in opentrn("run", program, "--inputs", source, flag, target, status=2).stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "pass --inputs or --random-inputs"),
        (["--random-inputs", "--inputs", "{}/x.npz"], "cannot be used with"),
        (["--random-inputs", "--threads", "0"], "--threads"),
        (["--random-inputs", "--simd", "mmx"], "portable, neon, avx2, avx512"),
        (["--random-inputs", "--outputs", "{}/out.csv"], "end the name in .safetensors or .npz"),
        (["--random-inputs", "--outputs", "{}/absent/out.npz"], "does not exist; create it first"),
        (["--random-inputs", "--outputs", "{}/o.npz", "--report", "{}/o.npz"], "need different names"),
        (["--random-inputs", "--outputs", "{}/o.npz", "--report", "{}"], "this is a folder"),
    ],
)
def test_usage(tmp_path, arguments, message):
    assert message in opentrn("run", ADD, *(word.format(tmp_path) for word in arguments), status=2).stderr
    assert not list(tmp_path.iterdir())

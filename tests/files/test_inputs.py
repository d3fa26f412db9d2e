"""Inputs that do not fit, and destinations that must be refused."""

import json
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
        ({"arr_0": GOOD, "arr_1": GOOD}, "numpy.savez was given no names"),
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


A = np.arange(128 * 512, dtype=np.float32).reshape(128, 512)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 100\n"


def added(folder, *inputs):
    """What the program says while it adds A and 2 A."""
    done = opentrn("run", ADD, *(f"--inputs={path}" for path in inputs), "--outputs", folder / "sum.npy")
    assert (np.load(folder / "sum.npy") == 3 * A).all()
    return done.stderr


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    save_file({"a": A, "lm_head.weight": A[0]}, folder / "model-1-of-2.safetensors")
    save_file({"b": 2 * A}, folder / "model-2-of-2.safetensors")
    files = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text("{}")
    return folder


def test_a_sharded_checkpoint(tmp_path, checkpoint):
    index = checkpoint / "model.safetensors.index.json"
    save_file({"a": 5 * A, "b": A}, checkpoint / "consolidated.safetensors")
    for named in checkpoint, index:
        added(tmp_path, named)
        shard = checkpoint / "model-2-of-2.safetensors"
        assert "also an input" in opentrn("run", ADD, "-i", named, "-o", shard, status=2).stderr
    index.unlink()
    assert "consolidated.safetensors and in" in refusal(ADD, checkpoint)
    (checkpoint / "consolidated.safetensors").unlink()
    assert 'does not use "lm_head.weight"' in added(tmp_path, checkpoint)


def test_a_checkpoint_s_index_is_not_overwritten(checkpoint):
    index = checkpoint / "model.safetensors.index.json"
    assert "also an input" in opentrn("run", ADD, "-i", checkpoint, "--report", index, status=2).stderr


def test_npy_files_beside_a_checkpoint(tmp_path, checkpoint):
    np.save(checkpoint / "prompt.npy", A)
    assert 'does not use "prompt"' in added(tmp_path, checkpoint)
    save_file({"b": 7 * A}, checkpoint / "model-2-of-2.safetensors")
    np.save(checkpoint / "b.npy", 2 * A)
    added(tmp_path, checkpoint)


def test_a_damaged_checkpoint(checkpoint):
    shard = checkpoint / "model-2-of-2.safetensors"
    save_file({"c": A}, shard)
    assert 'lacks the tensor "b"' in refusal(ADD, checkpoint)
    shard.write_text(POINTER)
    assert f"{shard}: this is a Git LFS pointer" in refusal(ADD, checkpoint)
    shard.unlink()
    assert f"{shard}: this shard of the checkpoint is missing" in refusal(ADD, checkpoint)
    assert "not the index" in refusal(ADD, checkpoint / "config.json")
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../x.safetensors"}}))
    assert "outside" in refusal(ADD, checkpoint)


def test_several_inputs(tmp_path):
    np.save(tmp_path / "a.npy", A)
    np.save(tmp_path / "aa.npy", A)
    np.savez(tmp_path / "rest.npz", b=2 * A, note="not a number")
    files = [tmp_path / "a.npy", tmp_path / "rest.npz"]
    assert 'does not use "note"' in added(tmp_path, *files)
    given = [f"--inputs={path}" for path in files]
    opentrn("check", ADD, *given)
    opentrn("profile", ADD, *given)
    assert "two tensors are named" in opentrn("run", ADD, *given, given[0], status=2).stderr
    assert 'does not use "note", "aa"' in added(tmp_path, *files, tmp_path / "aa.npy")
    (tmp_path / "none.hlo").write_text("e { x = f32[] constant(1) }")
    assert "has no inputs" in refusal(tmp_path / "none.hlo", files[0])


def test_an_unused_tensor_may_have_any_type(tmp_path):
    save_file({"a": A, "b": 2 * A, "scales": np.ones(4, np.uint16)}, tmp_path / "in.safetensors")
    (tmp_path / "in.safetensors").write_bytes((tmp_path / "in.safetensors").read_bytes().replace(b'"U16"', b'"C64"', 1))
    assert 'does not use "scales"' in added(tmp_path, tmp_path / "in.safetensors")

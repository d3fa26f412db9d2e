"""Tensor files against NumPy and the safetensors library, through a program that copies its input."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
from harness import copying_program, opentrn
from safetensors.numpy import save_file

INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
FP8 = [ml_dtypes.float8_e3m4, ml_dtypes.float8_e4m3, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def sample(dtype, shape):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


def assert_same(got, expected):
    assert got.dtype == expected.dtype or got.dtype.kind == "V"
    assert (got.shape, got.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 129), (17, 4097)])
def test_safetensors(tmp_path, dtype, shape):
    source, result = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({"x": sample(dtype, shape)}, source, metadata={"format": "np"})
    opentrn("run", copying_program(tmp_path, dtype, shape), "--inputs", source, "--outputs", result)
    [(_, expected)] = safetensors.deserialize(source.read_bytes())
    assert safetensors.deserialize(result.read_bytes()) == [("y", expected)]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS + FP8)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, dtype, save):
    x = sample(dtype, (127, 600))
    save(tmp_path / "in.npz", x=x)
    opentrn("run", copying_program(tmp_path, dtype, x.shape), "-i", tmp_path / "in.npz", "-o", tmp_path / "OUT.NPZ")
    assert_same(np.load(tmp_path / "OUT.NPZ")["y"], x)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("descr", ["<i4", ">i4", ">u2", ">f8"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_folder_in_any_order_and_version(tmp_path, order, descr, version):
    x = np.arange(3 * 5 * 7).reshape(3, 1, 5, 7).astype(descr[1:])
    (tmp_path / "in").mkdir()
    with open(tmp_path / "in/x.NPY", "wb") as file:
        np.lib.format.write_array(file, x.astype(descr, order=order), version)
    for stray in ("._x.npy", "notes.txt"):
        (tmp_path / "in" / stray).write_text("not a tensor")
    opentrn("run", copying_program(tmp_path, x.dtype, x.shape), "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert_same(np.load(tmp_path / "out/y.npy"), x)


def test_a_name_stays_inside_the_output_folder(tmp_path):
    program = copying_program(tmp_path, np.int8, [4], target=json.dumps("../y"))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kept").touch()
    opentrn("run", program, "--random-inputs", "--outputs", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["%2E.%2Fy.npy", "copy.tasm", "kept", "out"]
    assert "cannot safely hold" in opentrn("run", program, "--random-inputs", "-o", tmp_path / "o.npz", status=2).stderr


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS + FP8)
def test_made_up_inputs(tmp_path, dtype):
    def made_up(seed):
        program = copying_program(tmp_path, dtype, [100_003])
        opentrn("run", program, "--random-inputs", "--seed", seed, "--outputs", tmp_path / "y.npy")
        return np.load(tmp_path / "y.npy").view(dtype).astype(np.float64)

    values = made_up(1)
    assert set(values) == {0, 1} if dtype in INTEGERS else values.min() > 0 and values.max() < 1
    assert abs(values.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02
    assert (values == made_up(1)).all() and (values != made_up(2)).any()

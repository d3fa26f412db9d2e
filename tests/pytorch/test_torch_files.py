"""Tensor files as PyTorch writes them."""

import ml_dtypes
import numpy as np
import pytest
from harness import copying_program, opentrn

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save_is_refused_with_the_way_to_convert_it(tmp_path, zipped):
    torch.save({"x": torch.ones(4)}, tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    done = opentrn("run", copying_program(tmp_path, np.float32, [4]), "-i", tmp_path / "in.pt", status=2)
    assert "safetensors.torch.save_file(torch.load(PATH)" in done.stderr


def test_torch_bfloat16_transposed_and_saved_by_numpy(tmp_path):
    x = torch.arange(35).reshape(5, 7).bfloat16().T
    np.savez_compressed(tmp_path / "in.npz", x=x.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    program = copying_program(tmp_path, ml_dtypes.bfloat16, x.shape)
    opentrn("run", program, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").view(ml_dtypes.bfloat16).astype(float).tolist() == x.tolist()

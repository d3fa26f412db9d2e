"""`neuron-profile`, as public scripts call it."""

import json
import shlex
import subprocess

import nki
import nki.language as nl
import numpy as np
import opentrn
import pytest


@nki.jit
def product(x):
    y, tile = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x)
    nl.store(y, nl.copy(nl.matmul(tile, tile, transpose_x=True)))
    return y


@pytest.fixture
def profiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    product.compile(np.ones((128, 128), "f4")).save("file.neff")

    def run(line, status=0):
        done = subprocess.run(["neuron-profile", *shlex.split(line)], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_capture_and_view(profiler, tmp_path):
    assert "modelled" in profiler("capture -n file.neff").stderr
    viewed = profiler("view -n file.neff -s profile.ntff --output-format summary-json")
    [summary] = json.loads(viewed.stdout).values()
    assert "modelled" in viewed.stderr and summary["time_is_modelled"] and viewed.stdout.count("\n") == 1
    assert summary["total_time"] == pytest.approx(opentrn.load("file.neff").profile().total_ns / 1e9, rel=0.01)
    assert summary["hbm_read_bytes"] == summary["hbm_write_bytes"] == 128 * 128 * 4
    assert summary["mm_arithmetic_intensity"] == 2 * 128**3 / (2 * 128 * 128 * 4)
    assert 0 < summary["mfu_estimated_percent"] < summary["tensor_engine_active_time_percent"] < 1
    assert "total_time " in profiler("view -n file.neff -s profile.ntff --output-format summary-text").stdout
    profiler("view -n file.neff -s profile.ntff --output-format=json --output-file all.json")
    assert json.loads((tmp_path / "all.json").read_text()) == {"summary": [summary]}
    profiler("view -n file.neff -s profile.ntff --output-format perfetto")
    assert "matmul" in (tmp_path / "ntff.perfetto.json").read_text()


def test_every_nth_run_and_inputs(profiler, tmp_path):
    np.save("values.npy", np.ones((128, 128), "f4"))
    profiler("capture -n file.neff -s p.ntff --num-exec 5 --profile-nth-exec=2 --ignore-exec-errors x values.npy")
    assert sorted(path.name for path in tmp_path.glob("*.ntff")) == ["p_exec_2.ntff", "p_exec_4.ntff"]


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("capture -n missing.neff", 2, "missing.neff"),
        ("capture -n file.neff -s file.neff", 2, "file.neff"),
        ("capture -n file.neff x", 2, "pairs"),
        ("capture -n file.neff x missing.npy", 2, "missing.npy"),
        ("capture -n file.neff ../x file.neff", 2, "name of an input"),
        ("view -n file.neff -s file.neff --output-format summary-json", 2, "file.neff"),
        ("view -n file.neff -s profile.ntff", 3, "--html"),
        ("inspect", 3, "not supported"),
    ],
)
def test_refusals(profiler, line, status, message):
    assert message in profiler(line, status).stderr
    assert opentrn.load("file.neff").chip == "trn2"

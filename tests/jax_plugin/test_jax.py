"""The JAX plugin as a user starts it, the compile cache behind it, and StableHLO as input."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from opentrn import _cache, _graphs

GRAPH = b"HloModule m\nENTRY main {\n x = f32[3] parameter(0)\n ROOT y = f32[3] multiply(x, x)\n}"


def python(*arguments, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"} | settings
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def test_programs_agree_with_the_cpu():
    python("-m", "pytest", "-q", "--tb=short", str(Path(__file__).with_name("jax_on_neuron.py")))


def test_it_is_not_the_default_unasked():
    done = python("-c", "import jax; print(jax.default_backend(), len(jax.devices('neuron')))")
    assert (done.stdout, done.stderr) == ("cpu 8\n", "")


@pytest.mark.parametrize("setting, default", [(None, "neuron"), ("cpu", "cpu")])
def test_under_exec_it_is_the_default_unless_the_user_says_otherwise(monkeypatch, setting, default):
    monkeypatch.delenv("JAX_PLATFORMS")
    if setting:
        monkeypatch.setenv("JAX_PLATFORMS", setting)
    script = "import jax; print(jax.default_backend(), jax.devices('cpu')[0].platform)"
    assert command("exec", "--", sys.executable, "-c", script).stdout == f"{default} cpu\n"


def test_settings_choose_the_chip_and_save_what_ran(tmp_path):
    done = python(
        "-c",
        "import jax, numpy; print(jax.jit(lambda x: x @ x)(numpy.full(3, 1.001, 'f4')), jax.devices()[0].device_kind)",
        JAX_PLATFORMS="neuron",
        NEURON_CC_FLAGS="--model-type=transformer --target inf2 --auto-cast=matmult",
        OPENTRN_CACHE=str(tmp_path / "cache"),
        OPENTRN_SAVE_NEFFS=str(tmp_path / "saved"),
        OPENTRN_REPORT=str(tmp_path / "report"),
    )
    assert done.stdout == "3.0 trn1\n"
    assert json.loads((tmp_path / "report").read_text())["precision"]["auto_cast"] == "matmult"
    (neff,) = (tmp_path / "saved").glob("jit__lambda-*.neff")
    assert [path.read_bytes() for path in (tmp_path / "cache").glob("*/*.neff")] == [neff.read_bytes()]
    command("check", neff)
    command("verify", neff, "--hlo", neff.with_suffix(".hlo"))


def test_the_cache_is_keyed_on_graph_flags_and_compiler_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path))
    real, calls = opentrn._native.compile, []
    monkeypatch.setattr(opentrn._native, "compile", lambda *arguments: calls.append(1) or real(*arguments))

    def compiles(graph=GRAPH, **flags):
        calls.clear()
        _, model = _graphs.compile_graph("m", graph, _graphs.Flags(**flags))
        assert model.run([np.full(3, 2, "f4")])["output0"].tolist() == [4, 4, 4]
        return bool(calls)

    assert [compiles(), compiles()] == [True, False]
    (entry,) = tmp_path.glob("*/*.neff")
    whole = entry.read_bytes()
    for damaged in [b"", whole[:100], whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]]:
        entry.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]
    assert compiles(GRAPH.replace(b"multiply", b"add")) and compiles(target="trn1") and compiles(auto_cast="all")
    monkeypatch.setattr(_cache, "_compiler", lambda: "a later release")
    assert compiles()
    monkeypatch.setenv("OPENTRN_CACHE", str(entry))
    assert [compiles(), compiles()] == [True, True]


def test_writers_may_race_and_be_killed(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path))
    program = (
        "import sys; from opentrn import _cache\ndata = sys.argv[1].encode() * 2**20\n"
        "_cache.store('f', data); print(flush=True)\nwhile True: _cache.store('f', data)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, mark], stdout=subprocess.PIPE) for mark in "ab"]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        (entry,) = tmp_path.glob("*/f.neff")
        seen = {entry.read_bytes() for _ in range(100)}
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert seen | {entry.read_bytes()} <= {b"a" * 2**20, b"b" * 2**20}

    (entry.parent / ".opentrn-killed").touch()
    for path in entry.parent.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(_cache, "_MOST_BYTES", 2**20)
    _cache.store("0", b"new")
    assert [path.name for path in entry.parent.iterdir()] == ["0.neff"]


def test_stablehlo_is_converted_or_the_error_says_how(monkeypatch, tmp_path):
    x = np.arange(5, dtype="f4")
    function, source, neff = jax.jit(lambda x: x * x + 1), tmp_path / "f.mlir", tmp_path / "f.neff"
    source.write_bytes(b"\xef\xbb\xbf// saved\r\n" + function.lower(x).as_text().replace("\n", "\r\n").encode())
    monkeypatch.setenv("OPENTRN_PYTHON", sys.executable)
    command("compile", source, "--output", neff)
    portable = jax.export.export(function)(x).mlir_module_serialized
    for model in [opentrn.load(neff), opentrn.compile(portable)]:
        assert model.run([x])["output0"].tolist() == [1, 2, 5, 10, 17]

    with pytest.raises(opentrn.InputError, match="jaxlib cannot turn"):
        opentrn.compile(portable[:-20])
    monkeypatch.setenv("OPENTRN_PYTHON", str(tmp_path / "absent"))
    assert "pip install jaxlib" in command("compile", source, "--output", neff, status=3).stderr

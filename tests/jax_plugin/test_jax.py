"""The JAX plugin as a user starts it, and StableHLO as input."""

import json
import sys

import jax
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from jax_platforms import python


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


def test_it_steps_aside_only_for_the_vendors_plugin(tmp_path):
    (tmp_path / "libneuronxla").mkdir()
    (tmp_path / "libneuronxla/__init__.py").touch()
    script = f"""
import sys, libneuronxla
from jax._src.xla_bridge import _backend_factories as platforms
from opentrn._jax import initialize
del sys.modules["libneuronxla"]
sys.path.insert(0, {str(tmp_path)!r})
initialize()
print("neuron" in platforms)
del sys.path[0]
initialize()
print("neuron" in platforms)
"""
    assert python("-c", script).stdout.split() == ["False", "True"]


def test_a_second_process_partitions_nothing_and_no_files_are_left(tmp_path):
    script = """
import os, sys, jax, numpy as np
from opentrn import _stablehlo
os.chdir(os.environ["TMPDIR"])
if sys.argv[1] == "again":
    _stablehlo.for_each_device = None
x = jax.device_put(np.ones((8, 8), "f4"), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")))
jax.jit(lambda x: jax.debug.print("{}", (x.T @ x).sum()))(x)
"""
    (tmp_path / "work").mkdir()
    settings = {"JAX_PLATFORMS": "neuron", "OPENTRN_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "work")}
    assert [python("-c", script, turn, **settings).stdout for turn in ("first", "again")] == ["512.0\n"] * 2
    assert not any((tmp_path / "work").iterdir())


def test_the_library_works_with_no_python_attached(tmp_path):
    """As for a client in another language: jaxlib runs in a child, and warnings go to standard error."""
    script = """
import jax, numpy as np, opentrn._pjrt
opentrn._pjrt.attach = lambda: None
x = jax.device_put(np.float32([3, 1, 4, 2]), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")))
print(jax.jit(jax.numpy.sort)(x))
"""
    settings = {"NEURON_RT_NUM_CORES": "2", "OPENTRN_CACHE": "off", "OPENTRN_REPORT": str(tmp_path / "report")}
    done = python("-c", script, JAX_PLATFORMS="neuron", OPENTRN_PYTHON=sys.executable, **settings)
    assert done.stdout == "[1. 2. 3. 4.]\n" and "warning: jit_sort: not portable (sort)" in done.stderr
    reports = map(json.loads, (tmp_path / "report").read_text().splitlines())
    assert [report["collectives"]["rank"] for report in reports] == [0, 1]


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

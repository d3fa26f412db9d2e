"""`exec`, `env`, `neuronx-cc` and the `neuronxcc` modules."""

import os
import shlex
import subprocess
import sys

import harness
import ml_dtypes
import numpy as np
import opentrn
import pytest

GRAPH = """HloModule m
ENTRY e {
  x = f32[4,4] parameter(0), frontend_attributes={neff_input_names="left"}
  y = f32[4,4] parameter(1), frontend_attributes={neff_input_names="right"}
  d = f32[4,4] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  s = f32[4,4] subtract(x, y)
  ROOT t = (f32[4,4], f32[4,4]) tuple(d, s), frontend_attributes={neff_output_names="product,difference"}
}"""


@pytest.fixture
def cc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.hlo").write_text(GRAPH)

    def run(line, status=0):
        done = subprocess.run(["neuronx-cc", *shlex.split(line)], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_env_prints_what_exec_sets():
    outside = {"PATH": os.defpath, "PYTHONPATH": "/it's a $(folder)", "CPATH": ""}
    ours = shlex.join(map(str, harness.COMMAND))
    scripts = [f"{ours} exec -- env", f'eval "$({ours} env)"; eval "$({ours} env)"; env']
    first, second = (
        sorted(subprocess.check_output(["sh", "-c", it], env=outside, text=True).splitlines()) for it in scripts
    )
    root = os.environ["NEURON_ROOT"]
    assert [line for line in first if line[0] != "_"] == [line for line in second if line[0] != "_"]
    assert f"PYTHONPATH={root}/python:/it's a $(folder)" in first and f"CPATH={root}/include" in first


def test_exec_becomes_the_command():
    assert harness.opentrn("exec", "--", "sh", "-c", 'echo "$1"; exit 7', "sh", "--help", status=7).stdout == "--help\n"
    assert "no such command" in harness.opentrn("exec", "--", "no such command", status=2).stderr


@pytest.mark.parametrize(
    ("line", "output", "chip", "ignored"),
    [
        ("g.hlo --framework XLA --target trn2", "file.neff", "trn2", []),
        ("--framework=XLA --target=inf2 --output -x=.neff --auto-cast=none g.hlo", "-x=.neff", "trn1", []),
        (
            "--framework XLA --pipeline compile SaveTemps g.hlo --target trn3 --output=a.neff --lnc 1 --internal-a=2",
            "a.neff",
            "trn3",
            ["--pipeline=SaveTemps", "--internal-a=2"],
        ),
        (
            "--internal-b g.hlo -O1 --model-type transformer --verbose=35 --tensorizer-options '--a --b=1' -lnc 2",
            "file.neff",
            "trn2",
            [
                "--internal-b",
                "-O1",
                "--model-type=transformer",
                "--tensorizer-options=--a --b=1",
            ],
        ),
        ("g.hlo --optlevel=1 --verbose error --target trn2 --target trn1", "file.neff", "trn1", []),
    ],
)
def test_the_vendors_spellings(cc, line, output, chip, ignored):
    warnings = cc(f"compile {line}").stderr.splitlines()
    assert [warning.removeprefix("warning: ").split(" is ignored")[0] for warning in warnings] == ignored
    model, (x, y) = opentrn.load(output), np.arange(32, dtype=np.float32).reshape(2, 4, 4)
    outputs = model.run({"left": x, "right": y})
    assert (
        model.chip == chip
        and np.array_equal(outputs["product"], x @ y)
        and np.array_equal(outputs["difference"], x - y)
    )


def test_auto_cast_is_honoured(cc):
    cc("compile g.hlo --auto-cast matmul --auto-cast-type bf16")
    x = np.full((4, 4), 1.001, np.float32)
    assert np.array_equal(opentrn.load("file.neff").run([x, np.eye(4, dtype=np.float32)])["product"], np.ones((4, 4)))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("g.hlo --auto-cast all --auto-cast-type fp16", 3, "fp16"),
        ("g.hlo --disable-mixed-precision-accumulation", 3, "would change"),
        ("g.hlo --internal-hlo2tensorizer-options --experimental-unsafe-fp8e4m3fn-as-fp8e4m3", 3, "unsafe-fp8"),
        ("g.hlo --target trn1 --enable-saturate-infinity", 3, "saturate"),
        ("g.hlo --native-int64 disabled", 3, "int64"),
        ("g.hlo --pipeline tensorize", 3, "tensorize"),
        ("g.hlo --auto-cats all", 2, "--auto-cats"),
        ("g.hlo --framework TENSORFLOW", 2, "XLA"),
        ("g.hlo --target", 2, "needs a value"),
        ("g.hlo g.hlo", 2, "one graph"),
        ("missing.pb", 2, "missing.pb"),
        ("g.hlo --output g.hlo", 2, "g.hlo"),
        ("g.hlo --logfile ./g.hlo", 2, "also the graph"),
    ],
)
def test_refusals_write_nothing(cc, tmp_path, line, status, words):
    assert words in cc(f"compile {line}", status).stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"g.hlo": GRAPH}


def test_the_log_file_gets_what_the_terminal_does_not(cc, tmp_path):
    assert cc("compile g.hlo -O3 --verbose critical --logfile log").stderr == ""
    assert "-O3 is ignored" in (tmp_path / "log").read_text()


def test_the_modules_that_clients_import(cc, monkeypatch):
    import neuronxcc.nki.language as nl
    import neuronxcc.nki.typing as nt
    from neuronxcc import __version__
    from neuronxcc.driver.CommandDriver import main

    assert nl.bfloat16 == ml_dtypes.bfloat16 and nt.mutable_tensor[(1, 2), nl.float32].__origin__ is nt.mutable_tensor
    assert f"version {__version__}\n" in cc("--version").stdout
    monkeypatch.setattr(sys, "argv", ["neuronx-cc", "compile", "g.hlo", "--target", "trn1"])
    assert main() == 0 and opentrn.load("file.neff").chip == "trn1"
    monkeypatch.setattr(sys, "argv", ["neuronx-cc", "compile", "missing.pb"])
    with pytest.raises(SystemExit):
        main()

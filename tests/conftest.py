"""Every test runs as if under `opentrn exec`: it can import opentrn and the shims, and its children find libnrt."""

import os
import shlex
import signal
import sys

import pytest
from harness import COMMAND, ROOT, opentrn

# A shell makes its background jobs ignore Ctrl-C, and the tests of that would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
# XLA on the CPU is the reference here, so a test asks for the chip by name.
os.environ["JAX_PLATFORMS"] = "cpu"
for word in shlex.split(opentrn("env").stdout):
    if word != "export":
        name, value = word.split("=", 1)
        os.environ[name] = value
sys.path.insert(0, os.path.join(os.environ["NEURON_ROOT"], "python"))
# The scripts that tests start use the helpers too.
os.environ["PYTHONPATH"] += f"{os.pathsep}{ROOT}/tests/helpers{os.pathsep}{ROOT}"


@pytest.fixture
def as_installed(tmp_path, monkeypatch):
    """`opentrn`, `python` and `python3` are on the PATH."""
    (tmp_path / "bin").mkdir()
    for name, command in {"opentrn": COMMAND, "python": [sys.executable], "python3": [sys.executable]}.items():
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

"""Every test runs as if under `opentrn exec`: it can import opentrn and the shims, and its children find libnrt."""

import os
import shlex
import signal
import sys

from harness import ROOT, opentrn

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
os.environ["PYTHONPATH"] += os.pathsep + str(ROOT / "tests/helpers")

"""Every test runs as if under `opentrn exec`: it can import opentrn and the shims, and its children find libnrt."""

import os
import shlex
import sys

from harness import opentrn

for word in shlex.split(opentrn("env").stdout):
    if word != "export":
        name, value = word.split("=", 1)
        os.environ[name] = value
sys.path.insert(0, os.path.join(os.environ["NEURON_ROOT"], "python"))

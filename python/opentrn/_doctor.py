"""Tries one interface, for `opentrn doctor`, which holds this file's text: `python -c TEXT PROBE LIBNRT`.

It prints the versions that worked. If a package is absent it prints how to get it, and exits with `ABSENT`.
"""

import ctypes
import importlib.metadata
import os
import platform
import signal
import sys
from typing import NoReturn

ABSENT = 3
# A first import of PyTorch can take a minute on a slow disk.
MOST_SECONDS = 180
# As pyproject.toml has them. This text runs where the package may not import.
OLDEST_PYTHON = (3, 11)
GET_JAX = "run `pip install 'jax>=0.10.2,<0.13'`"
GET_PYTORCH = "run `pip install 'torch>=2.13,<2.17'`"
TESTED_PYTORCH = ((2, 13), (2, 16))


def absent(advice: str) -> NoReturn:
    print(advice)
    sys.exit(ABSENT)


def require(*packages: str, advice: str = "") -> str:
    """Their versions. A stand-in of ours has none, and does not count."""
    if sys.version_info < OLDEST_PYTHON:
        absent(f"this is Python {platform.python_version()}. Name Python 3.11 or later with --python")
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    except importlib.metadata.PackageNotFoundError:
        absent(advice or f"run `pip install {' '.join(packages)}`")


def expect(result: object) -> None:
    if result != [2, 4]:
        sys.exit(f"twice [1, 2] came to {result}")


def libnrt() -> str:
    library = ctypes.CDLL(sys.argv[2])
    if status := library.nrt_init(1, b"", b""):
        sys.exit(f"nrt_init returned {status}")
    library.nrt_close()
    return "programs find it under `opentrn exec`"


def python() -> str:
    versions = require("numpy", "ml_dtypes")
    import numpy as np

    import opentrn

    graph = "HloModule twice\nENTRY main {\n x = f32[2] parameter(0)\n ROOT y = f32[2] add(x, x)\n}"
    expect(opentrn.compile(graph).run([np.array([1, 2], np.float32)])["output0"].tolist())
    return f"Python {platform.python_version()}, {versions}"


def nki() -> str:
    require("numpy", "ml_dtypes")
    import nki
    import nki.language as nl
    import numpy as np

    @nki.jit
    def twice(x: nl.NkiTensor) -> nl.NkiTensor:
        y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(y, nl.multiply(nl.load(x), 2.0))
        return y

    expect(twice(np.array([[1, 2]], np.float32))[0].tolist())
    return "NKI " + importlib.import_module("opentrn.nki").__version__


def jax() -> str:
    versions = require("jax", "jaxlib", advice=GET_JAX)
    os.environ["JAX_PLATFORMS"] = "neuron"
    import jax

    from opentrn._jax.releases import doubt

    expect((2 * jax.numpy.array([1.0, 2.0])).tolist())
    return doubt() or versions


def pytorch() -> str:
    versions = require("torch", advice=GET_PYTORCH)
    import torch

    oldest, newest = TESTED_PYTORCH
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release < oldest:
        absent(f"{versions} is too old for the `neuron` device: {GET_PYTORCH}")
    expect((2 * torch.tensor([1.0, 2.0]).to("neuron")).tolist())
    return versions if release <= newest else f"opentrn was not tested with {versions}. If it fails, {GET_PYTORCH}"


def torch_xla() -> str:
    versions = require("torch", "torch_xla", advice="needed only by scripts that are written for it")
    import torch

    device = importlib.import_module("torch_xla").device()
    expect((2 * torch.tensor([1.0, 2.0]).to(device)).tolist())
    return versions


if __name__ == "__main__":
    signal.alarm(MOST_SECONDS)
    print(globals()[sys.argv[1]]())

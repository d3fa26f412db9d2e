"""Tries one interface, for `opentrn doctor`, which holds this file's text: `python -c TEXT PROBE`.

It prints the versions that worked. If a package is absent it prints how to get it, and exits with `ABSENT`.
"""

import ctypes
import importlib.metadata
import os
import platform
import signal
import sys

ABSENT = 3
# A first import of PyTorch can take a minute on a slow disk.
MOST_SECONDS = 180


def require(*packages: str, advice: str = "") -> str:
    """Their versions. A stand-in of ours has none, and does not count."""
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    except importlib.metadata.PackageNotFoundError:
        print(advice or f"run `pip install {' '.join(packages)}`")
        sys.exit(ABSENT)


def expect(result: object) -> None:
    if result != [2, 4]:
        sys.exit(f"twice [1, 2] came to {result}")


def libnrt() -> str:
    library = ctypes.CDLL("libnrt.so.1")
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
    versions = require("jax", "jaxlib")
    os.environ["JAX_PLATFORMS"] = "neuron"
    import jax

    expect((2 * jax.numpy.array([1.0, 2.0])).tolist())
    return versions


def pytorch() -> str:
    versions = require("torch")
    import torch

    expect((2 * torch.tensor([1.0, 2.0]).to("neuron")).tolist())
    return versions


def torch_xla() -> str:
    versions = require("torch", "torch_xla", advice="needed only by scripts that are written for it")
    import torch

    device = importlib.import_module("torch_xla").device()
    expect((2 * torch.tensor([1.0, 2.0]).to(device)).tolist())
    return versions


if __name__ == "__main__":
    signal.alarm(MOST_SECONDS)
    print(globals()[sys.argv[1]]())

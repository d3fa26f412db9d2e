"""The first generation of NKI, which `opentrn exec` provides as `neuronxcc.nki`.

It is a layer over the tracer of the current API. Its tensors are views that become the tracer's when an instruction
uses them, its masks become smaller views, and its instructions become the tracer's once their destination is known.
"""

from ._tensor import Tensor as tensor  # isort: skip  It loads the modules that need it, so it comes first.
from . import compiler, isa, language, nccl, typing
from ._kernel import Kernel, baremetal, benchmark, jit, nki_jit, profile, simulate_kernel, trace

__all__ = [
    "Kernel",
    "baremetal",
    "benchmark",
    "compiler",
    "isa",
    "jit",
    "language",
    "nccl",
    "nki_jit",
    "profile",
    "simulate_kernel",
    "tensor",
    "trace",
    "typing",
]

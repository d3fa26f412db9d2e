"""Runs programs for AWS Trainium and Inferentia2 on any CPU.

model = opentrn.load("model.neff")  # or opentrn.compile("model.hlo")
outputs = model.run({"input0": array})
"""

from . import operators
from ._compile import CompiledModel, compile
from ._errors import Error, InputError, InternalError, ProgramError, UnsupportedError
from ._findings import Findings
from ._model import Model, Outputs, load
from ._native import __version__
from ._portability import PortabilityWarning
from ._profile import Profile, ProfileDiff
from ._ranks import on_ranks
from ._reports import reports
from ._tensors import TensorSpec

__all__ = [
    "CompiledModel",
    "Error",
    "Findings",
    "InputError",
    "InternalError",
    "Model",
    "Outputs",
    "PortabilityWarning",
    "Profile",
    "ProfileDiff",
    "ProgramError",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "compile",
    "load",
    "on_ranks",
    "operators",
    "reports",
]

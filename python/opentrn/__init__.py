"""Runs programs for AWS Trainium and Inferentia2 on any CPU.

model = opentrn.load("model.neff")  # or opentrn.compile("model.hlo")
outputs = model.run({"input0": array})
"""

from typing import TYPE_CHECKING, Any

from . import operators
from ._breakdown import Breakdown, BreakdownDiff, profile
from ._compile import CompiledModel, compile
from ._errors import Error, InputError, InternalError, ProgramError, UnsupportedError
from ._findings import Findings
from ._model import Model, Outputs, load
from ._native import __version__
from ._placeholder import Placeholder
from ._portability import PortabilityWarning
from ._profile import Profile, ProfileDiff
from ._ranks import on_ranks
from ._reports import reports
from ._tensors import TensorSpec
from ._times import Times, modelled_time

if TYPE_CHECKING:
    from ._autotune import Tuning, Variant, autotune

__all__ = [
    "Breakdown",
    "BreakdownDiff",
    "CompiledModel",
    "Error",
    "Findings",
    "InputError",
    "InternalError",
    "Model",
    "Outputs",
    "Placeholder",
    "PortabilityWarning",
    "Profile",
    "ProfileDiff",
    "ProgramError",
    "TensorSpec",
    "Times",
    "Tuning",
    "UnsupportedError",
    "Variant",
    "__version__",
    "autotune",
    "compile",
    "load",
    "modelled_time",
    "on_ranks",
    "operators",
    "profile",
    "reports",
]


def __getattr__(name: str) -> Any:
    """`autotune` imports all of NKI, which most programs do not need."""
    if name not in __all__:
        raise AttributeError(f"module 'opentrn' has no attribute {name!r}")
    from . import _autotune

    return getattr(_autotune, name)

"""Runs programs for AWS Trainium and Inferentia2 on any CPU.

model = opentrn.load("model.neff")
outputs = model.run({"input0": array})
"""

from ._errors import Error, InputError, ProgramError, UnsupportedError
from ._model import Model, Outputs, load
from ._native import __version__
from ._tensors import TensorSpec

__all__ = [
    "Error",
    "InputError",
    "Model",
    "Outputs",
    "ProgramError",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "load",
]

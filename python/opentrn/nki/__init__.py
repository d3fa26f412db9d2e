"""NKI, the kernel language of Trainium. `opentrn exec` also provides this package as `nki`.

A call traces the function to the back end's kernel IR, compiles that to a NEFF, and runs it on the emulator.
"""

from . import collectives, isa, language, typing
from ._compiled import CompiledKernel
from ._errors import ConstraintWarning, SpillWarning
from ._kernel import Kernel, jit, simulate

# The release of the API that this follows. Clients compare it with the vendor's.
__version__ = "0.6.0+opentrn"

__all__ = [
    "CompiledKernel",
    "ConstraintWarning",
    "Kernel",
    "SpillWarning",
    "collectives",
    "isa",
    "jit",
    "language",
    "simulate",
    "typing",
]

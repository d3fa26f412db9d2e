"""NKI, the kernel language of Trainium. `opentrn exec` also provides this package as `nki`.

A call traces the function to the back end's kernel IR, compiles that to a NEFF, and runs it on the emulator.
"""

from . import collectives, compiler, isa, language, lnc, typing
from ._compiled import CompiledKernel
from ._errors import ConstraintWarning, SpillWarning
from ._kernel import Kernel, jit, simulate
from ._standalone import MultiRankExecutionError, execute, multi_rank_execute, multi_rank_simulate

# The release of the API that this follows. Clients compare it with the vendor's.
__version__ = "0.8.0+opentrn"

__all__ = [
    "CompiledKernel",
    "ConstraintWarning",
    "Kernel",
    "MultiRankExecutionError",
    "SpillWarning",
    "collectives",
    "compiler",
    "execute",
    "isa",
    "jit",
    "language",
    "lnc",
    "multi_rank_execute",
    "multi_rank_simulate",
    "simulate",
    "typing",
]

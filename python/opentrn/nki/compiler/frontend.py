"""The vendor has a front end that parses a kernel and one that traces it. Here both trace it."""

from collections.abc import Callable, Mapping
from typing import Any

from .._compiled import CompiledKernel
from .._kernel import jit


class NKIFrontend:
    def compile(
        self, kernel: Callable[..., Any], inputs: Mapping[str, Any], target: str, lnc: int = 1, **_options: Any
    ) -> CompiledKernel:
        """Compiles for these arguments, all the way to a NEFF. The other options steer only the vendor's passes."""
        return jit(kernel, platform_target=target)[lnc].compile(**inputs)


class ParserFrontend(NKIFrontend):
    pass


class TracerFrontend(NKIFrontend):
    pass

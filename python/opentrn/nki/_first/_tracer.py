"""All that this package takes from the tracer beyond its public API."""

from .._arguments import transformed
from .._core import compute
from .._errors import fail

__all__ = ["compute", "fail", "transformed"]

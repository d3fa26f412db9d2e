"""All that this package takes from the tracer beyond its public API."""

from .._arguments import transformed
from .._errors import fail
from ..language._elementwise import compute

__all__ = ["compute", "fail", "transformed"]

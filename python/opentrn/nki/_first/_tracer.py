"""All that this package takes from the tracer beyond its public API."""

from .._arguments import transformed
from .._core import compute, not_portable
from .._errors import fail
from .._looking import look
from .._showing import Seen, show_as_array

__all__ = ["Seen", "compute", "fail", "look", "not_portable", "show_as_array", "transformed"]

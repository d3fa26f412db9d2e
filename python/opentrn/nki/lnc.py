"""Exchanges between the two cores of a logical core."""

from .isa._cores import core_barrier, sendrecv_compute
from .isa._cores import exchange as sendrecv

__all__ = ["core_barrier", "sendrecv", "sendrecv_compute"]

"""What the package needs that is particular to Linux."""

import os

PJRT_LIBRARY = "libopentrn_pjrt.so"


def usable_cpus() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0))

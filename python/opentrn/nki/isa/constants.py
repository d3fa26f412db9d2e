"""The enumerations that instructions take."""

from enum import Enum, IntEnum


class engine(Enum):
    """The engine that runs an instruction."""

    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(Enum):
    """What an instruction does with its engine's accumulator."""

    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(Enum):
    """Who makes a transfer's descriptors."""

    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(Enum):
    """What a transfer does when a run-time index is out of bounds."""

    error = 0
    skip = 1


class matmul_perf_mode(Enum):
    """Whether a matmul takes two fp8 rows at once."""

    none = "none"
    double_row = "double_row"


class nc_version(IntEnum):
    """The core's generation: trn1, trn2 or trn3."""

    gen2 = 2
    gen3 = 3
    gen4 = 4


class dma_engine(Enum):
    """What carries out a `sendrecv`."""

    dma = 1
    gpsimd_dma = 2


class dependency(Enum):
    """Whether `depends_on` asks for a wait, or only for an order."""

    runtime = 0
    schedule = 1

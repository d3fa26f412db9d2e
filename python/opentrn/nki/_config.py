"""The options of `nki.jit` for the vendor's compiler. They are checked as it checks them, and steer nothing here."""

from dataclasses import dataclass, fields
from enum import Enum


class AddressRotation(Enum):
    AUTO = "auto"
    ENABLE = "enable"
    DISABLE = "disable"


class Allocation(Enum):
    COLORING = "coloring"
    LINEAR = "linear"


class AllocationMode(Enum):
    RING = "ring"
    FAST = "fast"
    MAX_REUSE = "max_reuse"


class SchedulingHeuristic(Enum):
    ASAP = "asap"
    CRITICAL_PATH = "critical_path"
    DMA_PREFETCH = "dma_prefetch"
    TRIVIAL = "trivial"


class OptLevel(Enum):
    O0 = 0
    O1 = 1
    O2 = 2


_MODES = tuple(f"experimental_{memory}allocation_mode" for memory in ("", "hbm_", "psum_", "sbuf_"))
_ENUMERATIONS: dict[str, type[Enum]] = {
    "address_rotation": AddressRotation,
    "allocation": Allocation,
    "experimental_scheduling_heuristic": SchedulingHeuristic,
    "opt_level": OptLevel,
    **dict.fromkeys(_MODES, AllocationMode),
}
_ONLY_WITH_LINEAR = ("prefetch_auto", "split_reused_buffers", *_MODES)
_ONLY_WITH_SCHEDULING = ("engine_balancing", "experimental_scheduling_heuristic")


@dataclass(frozen=True, kw_only=True)
class CompileConfig:
    """How the vendor's compiler allocates, schedules and optimises a kernel."""

    address_rotation: AddressRotation = AddressRotation.AUTO
    allocation: Allocation | None = None
    barrier_check: bool | None = None
    dead_code_elim: bool | None = None
    dma_copy_elim: bool | None = None
    element_widening: bool | None = None
    engine_balancing: bool | None = None
    experimental_allocation_mode: AllocationMode | None = None
    experimental_hbm_allocation_mode: AllocationMode | None = None
    experimental_psum_allocation_mode: AllocationMode | None = None
    experimental_sbuf_allocation_mode: AllocationMode | None = None
    experimental_scheduling_heuristic: SchedulingHeuristic | None = None
    nki_alloc_fallback: bool | None = None
    non_ssa_legalization: bool | None = None
    opt_level: OptLevel | None = None
    prefetch_auto: bool | None = None
    register_load_reuse: bool | None = None
    remove_overwritten_writes: bool | None = None
    remove_unused_instructions: bool | None = None
    sbuf_allocation_fallback: bool | None = None
    scheduling: bool | None = None
    split_reused_buffers: bool | None = None
    tensor_copy_elim: bool | None = None

    def __post_init__(self) -> None:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        for name, kind in _ENUMERATIONS.items():
            if given[name] is not None and not isinstance(given[name], kind):
                raise TypeError(f"{name} must be an nki.compiler.{kind.__name__}, not {given[name]!r}")
        if self.scheduling and self.allocation is not Allocation.LINEAR:
            raise ValueError("scheduling=True needs allocation=Allocation.LINEAR")
        for name in _ONLY_WITH_LINEAR:
            if given[name] and self.allocation is Allocation.COLORING:
                raise ValueError(f"{name} cannot be set with allocation=Allocation.COLORING")
        for name in _ONLY_WITH_SCHEDULING:
            if given[name] and not self.scheduling:
                raise ValueError(f"{name} needs scheduling=True")


@dataclass(frozen=True, kw_only=True)
class SpecializationConfig:
    """How a kernel is traced."""

    # Whether a kernel that it calls may have another `CompileConfig`, with only a warning.
    allow_nested_config_override: bool = False

"""Where this process stands in the job that `torchrun` started."""

import os

from ._hiding import refusal

__getattr__ = refusal(__name__)


def device_type() -> str:
    return "NEURON"


def using_pjrt() -> bool:
    return True


def is_spmd() -> bool:
    return False


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def global_ordinal() -> int:
    return int(os.environ.get("RANK", 0))


def local_ordinal() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_device_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def addressable_device_count() -> int:
    return 1


global_device_count = global_runtime_device_count = process_count = world_size
local_process_count = local_device_count
addressable_runtime_device_count = addressable_device_count
process_index = global_ordinal

"""The pinned tensor that DDP's C++ asks for where it looks for unused parameters.

A device written in Python can have no allocator for such memory. Ordinary memory serves, since no copy outlasts its
call.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame


def register(library: torch.library.Library) -> None:
    """`library` is one of `aten`."""
    allocate = torch.library.get_kernel(torch.ops.aten.empty_strided.default, "CPU")

    def empty_strided(keys: Any, *arguments: Any, pin_memory: bool | None = None, **named: Any) -> Tensor:
        tensor = allocate.call_boxed(keys, *arguments, **named)
        if pin_memory:
            tensor.untyped_storage().counts_as_pinned = True
        return tensor

    def is_pinned(tensor: Tensor, _device: Any = None) -> bool:
        return hasattr(tensor.untyped_storage(), "counts_as_pinned")

    # Dynamo would trace them where a graph has a break.
    skip = eval_frame._FrameAction.SKIP
    for kernel in (empty_strided, is_pinned):
        eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    library.impl("empty_strided", empty_strided, "CPU", with_keyset=True, allow_override=True)
    library.impl("is_pinned", is_pinned, "CPU", allow_override=True)

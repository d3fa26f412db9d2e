"""A traced module on several cores. They take their shares of a batch in turn, each with all the CPUs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Those of the smallest instance.
_USUAL_CORES = 2


class DataParallel(torch.nn.Module):
    def __init__(
        self,
        model: torch.nn.Module,
        device_ids: Sequence[int | str] | None = None,
        dim: int = 0,
        set_dynamic_batching: bool = True,
    ) -> None:
        from opentrn import InputError
        from opentrn._torch.tracing import modules

        super().__init__()
        self.module = model
        self.device_ids = list(range(_USUAL_CORES) if device_ids is None else device_ids)
        if not self.device_ids:
            raise ValueError("device_ids names no NeuronCore")
        self.dim = dim
        self.num_workers = 2 * len(self.device_ids)
        self.split_size: int | None = None
        if dim == 0 and set_dynamic_batching:
            # A module whose tensors share no batch dimension goes without.
            with contextlib.suppress(InputError):
                modules.set_dynamic_batch(model, True)

    def disable_dynamic_batching(self) -> None:
        from opentrn._torch.tracing import modules

        modules.set_dynamic_batch(self.module, False)

    def forward(self, *inputs: Any) -> Any:
        tensors, structure = pytree.tree_flatten(inputs)
        size = self.split_size or max(1, tensors[0].shape[self.dim] // len(self.device_ids))
        shares = zip(*(tensor.split(size, self.dim) for tensor in tensors), strict=True)
        results = [self.module(*structure.unflatten(share)) for share in shares]
        return pytree.tree_map(self._joined, *results)

    def _joined(self, *pieces: Any) -> Any:
        if not isinstance(pieces[0], torch.Tensor):
            return pieces[0]
        return torch.cat(pieces, self.dim) if pieces[0].ndim else torch.stack(pieces)

"""A traced kernel: its native module, and how the module's inputs and outputs stand for Python's values."""

import warnings
from collections import Counter
from dataclasses import dataclass
from math import prod
from typing import Any

from .. import _portability
from ._arguments import found_in, transformed
from ._core import NkiTensor, link
from ._dtypes import DType
from ._errors import ConstraintWarning
from ._trace import Trace


@dataclass(frozen=True)
class Result:
    """A returned tensor, as a view of one of the program's inputs or outputs."""

    port: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(port: str, tensor: NkiTensor) -> "Result":
        return Result(port, tensor.dtype, tensor.shape, tensor.strides, tensor.offset)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, NkiTensor)


class Program:
    def __init__(self, name: str, traces: list[Trace], returned: list[Any]) -> None:
        """`returned` is what the function gave on each core."""
        self.name = name
        self.target = traces[0].target
        self.has_collectives = any(trace.has_collectives for trace in traces)
        cores = [
            (trace, found_in(value, _is_tensor), [tensors for _, *tensors in trace.prints])
            for trace, value in zip(traces, returned, strict=True)
        ]
        self.linked = link(cores)
        # Equal only for traces that compile alike.
        self.digest = self.linked.digest
        results = [Result.of(*pair) for pair in zip(self.linked.results, cores[0][1], strict=True)]
        remaining = iter(results)
        # What the kernel returns, with a `Result` for each tensor.
        self.returned = transformed(returned[0], _is_tensor, lambda _tensor, _path: next(remaining))
        # For each argument that the kernel writes, its output.
        self.updates = dict(self.linked.updates)
        # How many bytes of each input and output the results hold.
        self.returned_bytes = Counter[str]()
        for result in set(results):
            sizes = (size for size, stride in zip(result.shape, result.strides, strict=True) if stride)
            self.returned_bytes[result.port] += prod(sizes) * result.dtype.itemsize
        # Each `device_print`: its text, the values, and the output that counts them.
        self.prints = [
            (prefix if trace.cores == 1 else f"{prefix} (core {trace.core})", Result.of(port, log), count)
            for trace, ports in zip(traces, self.linked.prints, strict=True)
            for (prefix, log, _), (port, count) in zip(trace.prints, ports, strict=True)
        ]
        # Each portability rule that is broken, after its file and line.
        self.unportable = self.linked.unportable

    def warn(self, strict: bool) -> None:
        for file, line, rule in self.unportable:
            _portability.report(rule, file, line, strict=strict)
        for file, line, message in self.linked.advice:
            warnings.warn_explicit(message, ConstraintWarning, file, line)

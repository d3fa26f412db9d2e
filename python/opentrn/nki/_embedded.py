"""A kernel as one operation of a JAX or PyTorch graph, whose NEFF takes in the kernel's instructions."""

import copy
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from .._tensors import TensorSpec
from ._arguments import transformed
from ._program import Result
from ._target import named_target

TARGET = "opentrn.kernel"
"""The custom call. Its operands are the kernel's inputs, and its configuration is the kernel's text."""


class Embedded:
    def __init__(self, kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any], target: str) -> None:
        self._call, self._target = (kernel, arguments, named), target
        kernel = copy.copy(kernel)
        kernel._target = named_target(target)
        compiled = kernel.compile(*arguments, **named)
        self.model, self.program, self.print = compiled.model, compiled._executable.program, compiled._executable.print
        self.text: str = self.program.texts[0]
        values = {leaf.name: leaf.value for leaf in compiled._leaves}
        self.inputs = {spec.name: values[spec.name] for spec in self.model.inputs}
        # Flat, since a result may be any view of one.
        self.outputs = [TensorSpec(spec.name, spec.dtype, (prod(spec.shape),)) for spec in self.model.outputs]

    @property
    def obstacle(self) -> str | None:
        """What keeps it out of a graph's NEFF, if anything does."""
        return "runs on two cores" if len(self.program.texts) > 1 else "prints" if self.program.prints else None

    def for_target(self, target: str) -> "Embedded":
        return self if target == self._target else Embedded(*self._call, target)

    def results(self, ports: Mapping[str, Any], view: Callable[[Any, Result], Any]) -> Any:
        """What the kernel returns, with each tensor made by `view` from the input or output that it lies in."""
        return transformed(
            self.program.returned,
            lambda value: isinstance(value, Result),
            lambda result, _path: view(ports[result.port], result),
        )

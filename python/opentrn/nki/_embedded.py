"""A kernel as one operation of a JAX or PyTorch graph, whose NEFF takes in the kernel's instructions."""

import inspect
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from .. import _native
from .._findings import Findings
from .._tensors import TensorSpec
from ._arguments import leaves_of, transformed
from ._compiled import CompiledKernel
from ._program import Program, Result
from ._target import named_target

TARGET = "opentrn.kernel"
"""The custom call. Its operands are the kernel's inputs, and its configuration is the kernel's text.

That is the one form of the IR that later releases read, and graphs with it are stored.
"""


class Embedded:
    def __init__(self, kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any], target: str) -> None:
        self._call = (kernel, arguments, named)
        self._target = target
        self._bound = inspect.signature(kernel.func).bind(*arguments, **named)
        self.leaves = leaves_of(self._bound.arguments)
        compiled = self._compiled()
        self.model = compiled.model
        self.program: Program = compiled._program
        self._executable = compiled._executable
        values = {leaf.name: leaf.value for leaf in compiled._leaves}
        self.inputs = {spec.name: values[spec.name] for spec in self.model.inputs}
        # Flat, since a result may be any view of one.
        self.outputs = [TensorSpec(spec.name, spec.dtype, (prod(spec.shape),)) for spec in self.model.outputs]

    def _compiled(self) -> CompiledKernel:
        return self._call[0]._compile(named_target(self._target), self._bound, self.leaves)

    @property
    def obstacle(self) -> str | None:
        """What keeps it out of a graph's NEFF, if anything does."""
        if self.program.linked.cores > 1 and not _native.Flags(self._target).two_cores:
            return "runs on two cores, while graphs are compiled for one (--lnc 1),"
        return "prints" if self.program.prints else None

    def text(self) -> str:
        """The kernel is checked here if one run can tell for all inputs. Otherwise its graph is, on every run."""
        linked = self.program.linked
        if _native.settings().check is False:
            return linked.poisoned_text(checked=False)
        findings = self.findings()
        if findings is None or findings.errors:
            return linked.poisoned_text(checked=True)
        findings.warn()
        # With no finding, nothing that it leaves unwritten can be seen.
        return linked.poisoned_text(checked=False) if findings else str(linked)

    def findings(self) -> Findings | None:
        """What the sanitizer finds, if that is the same for all inputs."""
        # On zeros, such a kernel might never end.
        if _native.settings().check is False or self.program.linked.is_steered:
            return None
        return self._executable.screening if self._executable.screening.for_all_inputs else None

    @property
    def interface(self) -> tuple[Any, ...]:
        """All that the graph around it relies on."""
        return list(self.inputs), self.outputs, self.program.updates, self.program.returned, self.obstacle

    def retraced(self) -> "Embedded":
        """Itself, unless something that the kernel reads has changed what it does."""
        program = self._compiled()._program
        return self if program.digest == self.program.digest else Embedded(*self._call, self._target)

    def for_target(self, target: str) -> "Embedded":
        return self if target == self._target else Embedded(*self._call, target)

    def results(self, ports: Mapping[str, Any], view: Callable[[Any, Result], Any]) -> Any:
        """What the kernel returns, with each tensor made by `view` from the input or output that it lies in."""
        return transformed(
            self.program.returned,
            lambda value: isinstance(value, Result),
            lambda result, _path: view(ports[result.port], result),
        )

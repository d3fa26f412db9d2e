"""A kernel that is compiled for one set of shapes."""

import contextlib
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _breakdown, _cache, _graphs, _native, _reports
from .._findings import Findings
from .._model import Model, Outputs, load
from .._placeholder import lacks_values
from .._profile import Profile
from .._ranks import current_rank
from ._arguments import Leaf, framework_of, from_numpy, to_numpy, transformed, write_back
from ._errors import SpillWarning
from ._program import Program, Result
from ._sharing import refuse_lost_writes, why_unwritable

# Only the kernels that were used last stay loaded. The number is a guess.
_MOST_LOADED_STATEMENTS = 1_000_000
_loaded: "weakref.WeakKeyDictionary[Executable, Model]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Executable:
    """The NEFF of a kernel's module, which is all that is cached: no more than that module went into it."""

    def __init__(self, key: str, program: Program) -> None:
        self._linked = program.linked
        self._statements = self._linked.statements
        self._plain: bytes | None = None
        if found := _cache.find(key):
            self._poisoned, model = found
            self._keep(model)
        else:
            self._poisoned, spills, differs = self._linked.compile(poison=True)
            self._plain = None if differs else self._poisoned
            for file, line, message in spills:
                warnings.warn_explicit(message, SpillWarning, file, line)
            # A kernel with a warning is compiled in each process, so that each is warned.
            if not spills:
                _cache.store(key, self._poisoned)
        if _native.settings().save_neffs:
            _graphs.save(f"{_graphs.file_stem(program.name, key)}.neff", self.neff)

    @property
    def neff(self) -> bytes:
        """As a chip would run it: without the fills that poison new tensors."""
        if self._plain is None:
            self._plain = self._linked.compile(poison=False)[0]
        return self._plain

    @property
    def model(self) -> Model:
        with _lock:
            if (model := _loaded.pop(self, None)) is not None:
                return _loaded.setdefault(self, model)
        return self._keep(load(self._poisoned))

    def run(self, inputs: Mapping[str, object] | Sequence[object], **options: Any) -> Outputs:
        """`Model.run`, with a report. Its modelled time leaves out the fills that poison new tensors."""
        model = self.model
        with _breakdown.as_a_whole():
            if _native.settings().times:
                model._native.time_as(self.neff)
            outputs = model.run(inputs, **options)
        if _reports.are_wanted():
            _reports.record(outputs.report)
        return outputs

    @functools.cached_property
    def screening(self) -> Findings:
        """The hazards of a run on zeros."""
        return Findings(*self.model._native.screen())

    def _keep(self, model: Model) -> Model:
        model._native.treat_as_kernel()
        model._is_kernel = True
        with _lock:
            total = self._statements
            for other in reversed(list(_loaded)):
                total += other._statements
                if total > _MOST_LOADED_STATEMENTS:
                    del _loaded[other]
            return _loaded.setdefault(self, model)


def _array(result: Result, ports: dict[str, np.ndarray]) -> np.ndarray:
    data = ports[result.port].reshape(-1).view(np.uint8)
    size = result.dtype.itemsize
    strides = [stride * size for stride in result.strides]
    return np.ascontiguousarray(np.ndarray(result.shape, result.dtype._host, data, result.offset * size, strides))


def print_logs(program: Program, ports: dict[str, np.ndarray]) -> None:
    for prefix, log, count in program.prints:
        for values in _array(log, ports)[: ports[count].item()]:
            print(f"{prefix}\n{values}")


@contextlib.contextmanager
def _as_its_rank(program: Program) -> Iterator[None]:
    """Where nothing else has made this process a rank, the default group of `torch.distributed` does."""
    dist = sys.modules.get("torch.distributed")
    if not (program.has_collectives and current_rank.get() is None and dist and dist.is_initialized()):
        yield
        return
    from .._torch.distributed import kernels_in_a_world

    token = current_rank.set(kernels_in_a_world.rank())
    try:
        yield
    finally:
        current_rank.reset(token)


class CompiledKernel:
    """A kernel with its arguments, from `kernel.compile(...)`."""

    def __init__(self, executable: Executable, program: Program, leaves: list[Leaf]) -> None:
        self._executable = executable
        self._program = program
        self._leaves = leaves

    @property
    def model(self) -> Model:
        """The loaded program. Its inputs have the names of the kernel's parameters."""
        return self._executable.model

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The arguments, as `model.run` takes them."""
        types = {spec.name: spec.dtype for spec in self.model.inputs}
        return {leaf.name: to_numpy(leaf).view(types[leaf.name]) for leaf in self._leaves}

    @property
    def written(self) -> list[Any]:
        """The arguments that a run writes."""
        return [leaf.value for leaf in self._leaves if leaf.name in self._program.updates]

    @property
    def neff(self) -> bytes:
        return self._executable.neff

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the NEFF, with the kernel's source lines in its debug info."""
        _native.write_file(path, self.neff, None)

    def run(self, **options: Any) -> Any:
        """What calling the kernel gives. The options are those of `Model.run`."""
        program = self._program
        leaves = self._leaves
        refuse_lost_writes(program, leaves)
        if options.get("strict") and program.unportable:
            program.warn(strict=True)
        inputs = self.inputs
        with _as_its_rank(program):
            ports = {**inputs, **self._executable.run(inputs, **options)}
        print_logs(program, ports)
        for leaf in leaves:
            if leaf.name in program.updates and not why_unwritable(leaf.value):
                write_back(leaf, ports[program.updates[leaf.name]].view(leaf.dtype._host))
        framework = next((name for leaf in leaves if (name := framework_of(leaf.value)) != "numpy"), None) or "numpy"

        def returned(result: Result, _path: str) -> Any:
            array = _array(result, ports)
            return from_numpy(array.copy() if result.port in inputs else array, framework)

        return transformed(program.returned, lambda value: isinstance(value, Result), returned)

    def check(self) -> Findings:
        """Runs under the sanitizer. Each finding names the kernel's source line."""
        return self.model.check(self._sample(self.model))

    def profile(self) -> Profile:
        """Runs under the timing model, which gives the time by engine and by source line."""
        plain = load(self.neff)
        return plain.profile(self._sample(plain))

    def _sample(self, model: Model) -> dict[str, np.ndarray]:
        """The arguments, with zeros for each that has no values."""
        types = {spec.name: spec.dtype for spec in model.inputs}

        def array(leaf: Leaf) -> np.ndarray:
            return np.zeros(leaf.shape, leaf.dtype._host) if lacks_values(leaf.value) else to_numpy(leaf)

        return {leaf.name: array(leaf).view(types[leaf.name]) for leaf in self._leaves}

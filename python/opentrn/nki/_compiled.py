"""A kernel that is compiled for one set of shapes."""

import os
import re
import threading
import warnings
import weakref
from typing import Any

import numpy as np

from .. import _cache, _graphs, _native
from .._errors import InputError
from .._findings import Findings
from .._model import Model, load
from .._profile import Profile
from ._arguments import Leaf, framework_of, from_numpy, to_numpy, transformed, write_back
from ._capacity import overflow, spill_notice
from ._errors import SpillWarning, error_at
from ._program import Program, Result
from ._target import PARTITIONS
from ._trace import PSUM, SBUF, Trace

# A model keeps its last run's memory for the next run, so only those that were used last stay loaded.
_MOST_LOADED_BYTES = 1 << 30
_loaded: "weakref.WeakKeyDictionary[Executable, Model]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Executable:
    """What is cached: it refers to no argument."""

    def __init__(self, program: Program, traces: list[Trace]) -> None:
        self.program = program
        key = _cache.key("nki", *program.texts)
        self.neff, model = _cache.find(key) or _build(key, program.texts, traces)
        self._bytes = sum(map(_working_bytes, traces))
        self._keep(model)
        _graphs.save(f"{_graphs.file_stem(program.name, key)}.neff", self.neff)

    @property
    def model(self) -> Model:
        with _lock:
            if (model := _loaded.pop(self, None)) is not None:
                return _loaded.setdefault(self, model)
        return self._keep(load(self.neff))

    def _keep(self, model: Model) -> Model:
        with _lock:
            total = self._bytes
            for other in reversed(list(_loaded)):
                total += other._bytes
                if total > _MOST_LOADED_BYTES:
                    del _loaded[other]
            return _loaded.setdefault(self, model)

    def inputs(self, leaves: list[Leaf]) -> dict[str, np.ndarray]:
        types = {spec.name: spec.dtype for spec in self.model.inputs}
        return {leaf.name: to_numpy(leaf).view(types[leaf.name]) for leaf in leaves}

    def print(self, ports: dict[str, np.ndarray]) -> None:
        for prefix, log, count in self.program.prints:
            for values in _array(log, ports)[: ports[count].item()]:
                print(f"{prefix}\n{values}")

    def run(self, leaves: list[Leaf], **options: Any) -> Any:
        inputs = self.inputs(leaves)
        ports = {**inputs, **self.model.run(inputs, **options)}
        self.print(ports)
        for leaf in leaves:
            if leaf.name in self.program.updates:
                write_back(leaf, ports[self.program.updates[leaf.name]].view(leaf.dtype._host))
        framework = next((name for leaf in leaves if (name := framework_of(leaf.value)) != "numpy"), None) or "numpy"

        def returned(result: Result, _path: str) -> Any:
            array = _array(result, ports)
            return from_numpy(array.copy() if result.port in inputs else array, framework)

        return transformed(self.program.returned, lambda value: isinstance(value, Result), returned)


def _working_bytes(trace: Trace) -> int:
    """About how much memory a run maps, apart from its inputs and outputs. `ulimit -v` counts untouched pages too."""
    in_hbm = sum(storage.bytes for storage in trace.storages if not storage.on_chip and not storage.is_port)
    return in_hbm + PARTITIONS * trace.target.sbuf_bytes


def _array(result: Result, ports: dict[str, np.ndarray]) -> np.ndarray:
    data, size = ports[result.port].reshape(-1).view(np.uint8), result.dtype.itemsize
    strides = [stride * size for stride in result.strides]
    return np.ascontiguousarray(np.ndarray(result.shape, result.dtype._host, data, result.offset * size, strides))


def _build(key: str, texts: list[str], traces: list[Trace]) -> tuple[bytes, Model]:
    neff, spilled = _compile(texts, traces)
    model = load(neff)
    notices = (spill_notice(trace) for trace, spills in zip(traces, spilled, strict=True) if spills)
    if notice := next(filter(None, notices), None):
        warnings.warn_explicit(notice[0], SpillWarning, *notice[1:])
    # A kernel with a warning is compiled in each process, so that each is warned.
    else:
        _cache.store(key, neff)
    return neff, model


def _compile(texts: list[str], traces: list[Trace]) -> tuple[bytes, list[int]]:
    try:
        return _native.compile_kernel(texts)
    except MemoryError as error:
        region = {"SBUF": SBUF, "PSUM": PSUM}.get(str(error)[:4])
        raise (InputError(str(error)) if region is None else overflow(traces, region)) from None
    except InputError as error:
        place = re.search(r"\n  at: (.*):(\d+)$", str(error))
        if place is None:
            raise
        raise error_at(place[1], int(place[2]), str(error)[: place.start()]) from None


class CompiledKernel:
    """A kernel with its arguments, from `kernel.compile(...)`."""

    def __init__(self, executable: Executable, leaves: list[Leaf]) -> None:
        self._executable, self._leaves = executable, leaves

    @property
    def model(self) -> Model:
        """The loaded program. Its inputs have the names of the kernel's parameters."""
        return self._executable.model

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The arguments, as `model.run` takes them."""
        return self._executable.inputs(self._leaves)

    @property
    def neff(self) -> bytes:
        return self._executable.neff

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the NEFF, with the kernel's source lines in its debug info."""
        _native.write_file(path, self.neff, None)

    def run(self, **options: Any) -> Any:
        """What calling the kernel gives. The options are those of `Model.run`."""
        return self._executable.run(self._leaves, **options)

    def check(self) -> Findings:
        """Runs under the sanitizer. Each finding names the kernel's source line."""
        return self.model.check(self.inputs)

    def profile(self) -> Profile:
        """Runs under the timing model, which gives the time by engine and by source line."""
        return self.model.profile(self.inputs)

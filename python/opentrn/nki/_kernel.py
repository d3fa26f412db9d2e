"""Kernels: functions that are traced, compiled and run when they are called."""

import copy
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from .. import _jax
from .._findings import Findings
from .._profile import Profile
from . import _cache
from ._arguments import Leaf, framework_of, leaves_of, transformed, warn_of_lost_gradient
from ._compiled import CompiledKernel, Executable
from ._errors import fail
from ._program import Linker, Result
from ._target import Target, chosen_target
from ._tensor import NkiTensor
from ._trace import SHARED_HBM, Storage, Trace, active

_MOST_KEPT = 64
_lock = threading.Lock()
_serials = itertools.count()
# How a graph of PyTorch's, which holds only plain values, names a kernel.
by_serial: "weakref.WeakValueDictionary[int, Kernel]" = weakref.WeakValueDictionary()


class Kernel:
    """A function under `nki.jit`. `kernel[2]` is the same kernel on two cores."""

    def __init__(self, function: Callable[..., Any], target: str | Target | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.func, self._target = function, target
        self._grid: tuple[int, ...] = ()
        self._executables: dict[Hashable, Executable] = {}
        self._serial = next(_serials)
        by_serial[self._serial] = self

    def __getitem__(self, lnc: Any) -> "Kernel":
        grid = tuple(lnc) if isinstance(lnc, tuple | list) else (lnc,)
        if grid not in ((1,), (2,)):
            fail(f"a kernel runs on 1 or 2 cores, not {lnc!r}")
        launched = copy.copy(self)
        launched._grid = (int(grid[0]),)
        return launched

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from .._torch import kernel as in_torch

            return in_torch.call_kernel(self, args, kwargs)
        if active.get() is not None:
            return self.func(*args, **kwargs)
        if "jax" in sys.modules and _jax.traces_for_the_chip((args, kwargs)):
            from .._jax import kernel as in_jax

            return in_jax.call_kernel(self, args, kwargs)
        compiled = self.compile(*args, **kwargs)
        jax = sys.modules.get("jax")
        if jax is not None and any(isinstance(leaf.value, jax.core.Tracer) for leaf in compiled._leaves):
            return _called_back(jax, compiled)
        warn_of_lost_gradient(self, (leaf.value for leaf in compiled._leaves))
        return compiled.run()

    def check(self, /, *args: Any, **kwargs: Any) -> Findings:
        """Short for `compile(...).check()`."""
        return self.compile(*args, **kwargs).check()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Short for `compile(...).profile()`."""
        return self.compile(*args, **kwargs).profile()

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """Compiles for these arguments, or finds the result in the cache, and does not run."""
        target, bound = chosen_target(self._target), inspect.signature(self.func).bind(*args, **kwargs)
        if self._grid == (2,) and target.generation < 3:
            fail(f"{target.name} has one core in a logical core; two need trn2 or later")
        leaves = leaves_of(bound.arguments)
        settings = transformed(bound.arguments, framework_of, lambda value, _: NkiTensor)
        given = _cache.fingerprint([target.name, self._grid, [leaf[:3] for leaf in leaves], settings])
        reached = _cache.fingerprint(self.func) if self._executables else None
        executable = self._executables.get((given, reached))
        if executable is None:
            executable = self._build(target, bound, leaves)
            # Taken after the trace, which may itself have changed what the function reaches.
            reached = _cache.fingerprint(self.func)
            with _lock:
                if given is not None and reached is not None:
                    self._executables[given, reached] = executable
                if len(self._executables) > _MOST_KEPT:
                    del self._executables[next(iter(self._executables))]
        return CompiledKernel(executable, leaves)

    def _build(self, target: Target, bound: inspect.BoundArguments, leaves: list[Leaf]) -> Executable:
        traces = [Trace(target, core, self._grid) for core in range(self._grid[0] if self._grid else 1)]
        returned = [self._trace(trace, bound, leaves) for trace in traces]
        code = getattr(inspect.unwrap(self.func), "__code__", None)
        place = (code.co_filename, code.co_firstlineno) if code else ("<kernel>", 0)
        return Executable(Linker(getattr(self, "__name__", "kernel"), place, leaves, traces).link(returned), traces)

    def _trace(self, trace: Trace, bound: inspect.BoundArguments, leaves: list[Leaf]) -> Any:
        remaining = iter(leaves)

        def argument(_value: Any, _path: str) -> NkiTensor:
            name, shape, dtype, _ = next(remaining)
            return NkiTensor(shape, dtype, Storage(trace, SHARED_HBM, shape, dtype, name), SHARED_HBM, name)

        own = inspect.BoundArguments(bound.signature, transformed(bound.arguments, framework_of, argument))
        token = active.set(trace)
        try:
            return self.func(*own.args, **own.kwargs)
        finally:
            active.reset(token)


def _called_back(jax: Any, compiled: CompiledKernel) -> Any:
    """Under `jax.jit` the values come later, so the run is a callback."""
    executable, leaves = compiled._executable, compiled._leaves

    def run(*values: Any) -> Any:
        arrays = jax.device_get(values)
        return executable.run([leaf._replace(value=array.copy()) for leaf, array in zip(leaves, arrays, strict=True)])

    def shape(result: Result, _path: str) -> Any:
        return jax.ShapeDtypeStruct(result.shape, result.dtype._host)

    shapes = transformed(executable.program.returned, lambda value: isinstance(value, Result), shape)
    return jax.pure_callback(run, shapes, *(leaf.value for leaf in leaves))


def jit(fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Makes a function a kernel. `platform_target` names the chip; the vendor's other options are ignored."""
    if fn is None:
        return functools.partial(jit, **kwargs)
    if not callable(fn):
        fail(f"it takes a function, not {fn!r}")
    return fn if isinstance(fn, Kernel) else Kernel(fn, kwargs.get("platform_target"))


def simulate(kernel: Callable[..., Any]) -> Kernel:
    """The kernel itself: every kernel is compiled to a NEFF, which the emulator runs."""
    return jit(kernel)

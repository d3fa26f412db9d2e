"""Kernels: functions that are traced, compiled and run when they are called."""

import copy
import difflib
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, TypeVar

from .. import _cache, _jax, _native
from .._findings import Findings
from .._profile import Profile
from ._arguments import Leaf, found_in, framework_of, leaves_of, transformed, wants_gradient
from ._compiled import CompiledKernel, Executable
from ._config import CompileConfig, SpecializationConfig
from ._core import NkiTensor, advise
from ._errors import fail
from ._looking import is_debugged, simulating, simulation
from ._program import Program, Result
from ._purity import fingerprint
from ._sharing import refuse_lost_writes, same_tensors
from ._sources import keep_unsaved
from ._target import Target, chosen_target, named_target
from ._trace import Trace, active

Kept = TypeVar("Kept")
_MOST_KEPT = 64
# Those of the vendor's `nki.jit`. All but the first steer only its compiler or its choice of framework.
_OPTIONS = (
    "platform_target",
    "compile_config",
    "specialization_config",
    "mode",
    "debug_kernel",
    "show_compiler_tb",
    "experimental_flags",
    "enable_stack_allocator",
    "additional_compile_opt",
)
_CONFIGS = {"compile_config": CompileConfig, "specialization_config": SpecializationConfig}
_lock = threading.Lock()
_serials = itertools.count()
# How a graph of PyTorch's, which holds only plain values, names a kernel.
by_serial: "weakref.WeakValueDictionary[int, Kernel]" = weakref.WeakValueDictionary()


class Kernel:
    """A function under `nki.jit`. `kernel[2]` is the same kernel on two cores."""

    def __init__(self, function: Callable[..., Any], target: str | Target | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.func = function
        self._target = target
        self._grid: tuple[int, ...] = ()
        self._configs: dict[str, Any] = {}
        self._executables: dict[str, Executable] = {}
        self._traced: dict[Hashable, tuple[Program, Executable]] = {}
        self._serial = next(_serials)
        self._simulates = False
        by_serial[self._serial] = self
        self._original: Kernel | None = None

    def __copy__(self) -> "Kernel":
        """A copy has the original's serial, so it keeps the original alive."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _original=self._original or self)
        return other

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
        if (trace := active.get()) is not None:
            if self._configs:
                self._check_nested_in(trace)
            return self.func(*args, **kwargs)
        if "torch" in sys.modules and (results := _on_a_device(self, args, kwargs)) is not NotImplemented:
            return results
        if "jax" in sys.modules and _jax.traces_for_the_chip((args, kwargs)):
            from .._jax import kernel as in_jax

            return in_jax.call_kernel(self, args, kwargs)
        compiled = self.compile(*args, **kwargs)
        jax = sys.modules.get("jax")
        if jax is not None and any(isinstance(leaf.value, jax.core.Tracer) for leaf in compiled._leaves):
            return _called_back(jax, compiled)
        if wants_gradient(leaf.value for leaf in compiled._leaves):
            from ._gradient import guarded

            tensors = {leaf.name: leaf.value for leaf in compiled._leaves if framework_of(leaf.value) == "torch"}
            return guarded(compiled._program, tensors, compiled.run())
        return compiled.run()

    def _check_nested_in(self, trace: Trace) -> None:
        own = self._configs.get("compile_config")
        if own is not None and own != trace.configs.get("compile_config", CompileConfig()):
            message = f"`{self.func.__name__}` is called from inside another kernel, whose `compile_config` differs"
            if not trace.configs.get("specialization_config", SpecializationConfig()).allow_nested_config_override:
                fail(f"{message}; give that one SpecializationConfig(allow_nested_config_override=True)")
            advise(message)

    def _launch_grid(self, target: Target) -> tuple[int, ...]:
        """The brackets come before `NEURON_LOGICAL_NC_CONFIG`."""
        is_paired = not self._grid and target.generation >= 3 and _native.settings().logical_core_size == 2
        return (2,) if is_paired else self._grid

    def with_schedule(self, edges: Any, kind: Any = None) -> "Kernel":
        """Takes pairs of an instruction's `name` and those that it follows. It has no effect; `depends_on` has."""
        if not all(isinstance(edge, tuple | list) and len(edge) == 2 for edge in edges):
            fail(f"it takes pairs of an instruction's name and the names of those before it, not {edges!r}")
        return self

    def check(self, /, *args: Any, **kwargs: Any) -> Findings:
        """Short for `compile(...).check()`."""
        return self.compile(*args, **kwargs).check()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Short for `compile(...).profile()`."""
        return self.compile(*args, **kwargs).profile()

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """Compiles for these arguments, or finds the result in the cache, and does not run."""
        target = chosen_target(self._target)
        bound = inspect.signature(self.func).bind(*args, **kwargs)
        starts_simulation = simulation.get() is None and (self._simulates or _native.settings().nki_simulator)
        with simulating() if starts_simulation else nullcontext():
            return self._compile(target, bound, leaves_of(bound.arguments))

    def _compile(self, target: Target, bound: inspect.BoundArguments, leaves: list[Leaf]) -> CompiledKernel:
        if self._grid == (2,) and target.generation < 3:
            fail(f"{target.name} has one core in a logical core; two need trn2 or later")
        program, executable = self._build(target, bound, leaves, {})
        # Which arguments are written is known only now.
        if owners := same_tensors(leaves, program.updates):
            program, executable = self._build(target, bound, leaves, owners)
        if program.unportable and _native.settings().strict:
            program.warn(strict=True)
        return CompiledKernel(executable, program, leaves)

    def _build(
        self, target: Target, bound: inspect.BoundArguments, leaves: list[Leaf], owners: dict[str, str]
    ) -> tuple[Program, Executable]:
        """Traces, unless that is sure to give what it gave before. Compiles, unless the trace is known."""
        settings = transformed(bound.arguments, framework_of, lambda _value, _path: NkiTensor)
        reached = [self.func, target.name, self._launch_grid(target), [leaf[:3] for leaf in leaves], owners, settings]
        simulated = simulation.get()
        before = None if simulated and is_debugged() else fingerprint(reached)
        if known := self._traced.get((before, bool(simulated))):
            return known
        program = self._link(target, bound, leaves, owners)
        keep_unsaved(program.linked.files)
        key = _cache.key("nki", program.digest)
        executable = self._executables.get(key)
        if executable is None:
            program.warn(_native.settings().strict)
            executable = _remember(self._executables, key, Executable(key, program))
        # A trace that changes what it reads must run again, and so must one that has shown values.
        if before is not None and before == fingerprint(reached) and not (simulated and simulated.has_looked):
            _remember(self._traced, (before, bool(simulated)), (program, executable))
        return program, executable

    def _link(
        self, target: Target, bound: inspect.BoundArguments, leaves: list[Leaf], owners: dict[str, str]
    ) -> Program:
        code = getattr(inspect.unwrap(self.func), "__code__", None)
        place = (code.co_filename, code.co_firstlineno) if code else ("<kernel>", 0)
        name = getattr(self, "__name__", "kernel")
        grid = self._launch_grid(target)
        traces = [Trace(name, target, core, grid, place) for core in range(grid[0] if grid else 1)]
        if simulated := simulation.get():
            simulated.follow(traces, leaves, owners)
        return Program(name, traces, [self._trace(trace, bound, leaves, owners) for trace in traces])

    def _trace(self, trace: Trace, bound: inspect.BoundArguments, leaves: list[Leaf], owners: dict[str, str]) -> Any:
        """An argument that is in `owners` is the same tensor as the one that it names."""
        tensors = {name: trace.argument(shape, dtype, name) for name, shape, dtype, _ in leaves}
        remaining = (tensors[owners.get(name, name)] for name in tensors)
        arguments = transformed(bound.arguments, framework_of, lambda _value, _path: next(remaining))
        own = inspect.BoundArguments(bound.signature, arguments)
        token = active.set(trace)
        trace.configs = self._configs
        try:
            returned = self.func(*own.args, **own.kwargs)
            trace.refuse_unfinished()
            return returned
        finally:
            active.reset(token)


def _on_a_device(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives `NotImplemented` unless a tensor of PyTorch's is on a device, or stands for one while PyTorch traces."""
    torch = sys.modules["torch"]
    tensors = found_in((args, kwargs), torch.is_tensor)
    if tensors and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        # `torch_neuronx.trace` records what happens to real tensors.
        from .._torch.kernel import traced

        return traced(kernel._serial, kernel._grid, args, kwargs)
    if all(type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu for tensor in tensors):
        return NotImplemented
    from .._torch.device import kernels

    return kernels.call(kernel, args, kwargs)


def _remember(kept: dict[Any, Kept], key: Hashable, value: Kept) -> Kept:
    with _lock:
        kept[key] = value
        if len(kept) > _MOST_KEPT:
            del kept[next(iter(kept))]
    return value


def _called_back(jax: Any, compiled: CompiledKernel) -> Any:
    """Under `jax.jit` the values come later, so the run is a callback."""
    program = compiled._program
    leaves = compiled._leaves
    refuse_lost_writes(program, leaves, under_jit=True)

    def run(*values: Any) -> Any:
        arrays = jax.device_get(values)
        given = [leaf._replace(value=array.copy()) for leaf, array in zip(leaves, arrays, strict=True)]
        return CompiledKernel(compiled._executable, program, given).run()

    def shape(result: Result, _path: str) -> Any:
        return jax.ShapeDtypeStruct(result.shape, result.dtype._host)

    shapes = transformed(program.returned, lambda value: isinstance(value, Result), shape)
    return jax.pure_callback(run, shapes, *(leaf.value for leaf in leaves))


def jit(fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Makes a function a kernel. `platform_target` names the chip; the vendor's other options have no effect."""
    for name in kwargs.keys() - _OPTIONS:
        hint = "".join(f"did you mean `{near}`? " for near in difflib.get_close_matches(name, _OPTIONS, 1))
        fail(f"it has no option `{name}`; {hint}the options are {', '.join(_OPTIONS)}")
    if (target := kwargs.get("platform_target")) is not None:
        named_target(target, "platform_target")
    configs = {name: kwargs[name] for name in _CONFIGS if kwargs.get(name) is not None}
    for name, config in configs.items():
        if not isinstance(config, _CONFIGS[name]):
            raise TypeError(f"{name} must be an nki.compiler.{_CONFIGS[name].__name__}, not {config!r}")
    if fn is None:
        return functools.partial(jit, **kwargs)
    if not callable(fn):
        fail(f"it takes a function, not {fn!r}")
    if not isinstance(fn, Kernel):
        kernel = Kernel(fn, target)
    elif target is None and not configs:
        return fn
    else:
        kernel = Kernel(fn.func, target or fn._target)
        kernel._grid = fn._grid
        kernel._simulates = fn._simulates
        configs = fn._configs | configs
    kernel._configs = configs
    return kernel


def simulate(kernel: Callable[..., Any]) -> Kernel:
    """The same kernel, in which `print` and a debugger show the values of tensors and registers."""
    simulated: Kernel = copy.copy(jit(kernel))
    simulated._simulates = True
    return simulated

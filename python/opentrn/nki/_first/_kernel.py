"""Kernels, and the decorators that say how one is run.

A kernel is one of the tracer's, whose function runs every program of the launch grid that falls to its core.
"""

import copy
import functools
import glob
import inspect
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._findings import Findings
from ..._profile import Profile
from .. import CompiledKernel, simulate
from .. import jit as traced
from .. import language as nl
from . import _moves, _values  # noqa: F401  The second gives tensors their text.
from ._launch import Factors, Launch, active, cores_of, programs_of, spmd_dim
from ._memory import PRIVATE_HBM
from ._tensor import Tensor
from ._tracer import fail, transformed
from ._types import IN_HBM
from .typing import Placeholder

_MODES = ("auto", "jax", "torchxla", "baremetal", "benchmark", "profile", "simulation", "trace")
_FILES = ("save_neff_name", "save_trace_name", "artifacts_dir")
_PERCENTILES = (0, 1, 10, 25, 50, 90, 99, 100)


class _Rules(NamedTuple):
    """All that decides a trace, beside the function and its arguments."""

    grid: Factors
    places_tiles: bool
    returns_tiles: bool


def _run_programs(function: Callable[..., Any], rules: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    grid, places_tiles, returns_tiles = rules
    launch = Launch(grid, places_tiles)
    tensors: dict[int, Tensor] = {}

    def ours(tensor: Any, _path: str) -> Tensor:
        return tensors.setdefault(id(tensor), Tensor.around(launch, tensor))

    def theirs(tensor: Tensor, _path: str) -> Any:
        if tensor.memory.on_chip and returns_tiles:
            tensor, tile = Tensor.around(launch, nl.ndarray(tensor.shape, IN_HBM[tensor.dtype], nl.shared_hbm)), tensor
            _moves.transfer(tensor, tile)
        if tensor.buffer is PRIVATE_HBM and len(programs) > 1:
            fail("each program has its own tensors in nl.hbm, so one that is returned must be in nl.shared_hbm")
        return tensor.read()

    args, kwargs = transformed((args, kwargs), lambda value: isinstance(value, nl.NkiTensor), ours)
    programs = list(programs_of(grid, nl.program_id(0)))
    token = active.set(launch)
    try:
        for launch.program in programs:
            launch.declared = 0
            returned = function(*args, **kwargs)
            launch.settle()
        if returned is not None:
            _refuse_updates(function, args, kwargs, returned)
        return transformed(returned, lambda value: type(value) is Tensor, theirs)
    finally:
        active.reset(token)


def _refuse_updates(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any) -> None:
    """Kernels first wrote their results to arguments. One that returns any writes only those it marks and returns."""
    results: list[Any] = []
    transformed(returned, lambda value: type(value) is Tensor, lambda tensor, _path: results.append(tensor.memory))
    signature = inspect.signature(function)
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        writer = value.memory.block(0).writer if type(value) is Tensor else None
        annotation = signature.parameters[name].annotation
        if writer is not None and not re.search(r"\bmutable", str(annotation)):
            writer.run(fail, f"the parameter `{name}` is immutable; annotate it as neuronxcc.nki.typing.mutable_tensor")
        if writer is not None and value.memory not in results:
            writer.run(fail, f"the kernel writes the parameter `{name}`, so it must return it with its other results")


class Latency:
    """The modelled time of a run, which is the same at every percentile."""

    def __init__(self, microseconds: float) -> None:
        self._microseconds = microseconds

    def get_latency_percentile(self, percentile: int) -> float:
        """In microseconds."""
        if percentile not in _PERCENTILES:
            raise ValueError(f"the percentile is {percentile!r}, but must be one of {_PERCENTILES}")
        return self._microseconds


class BenchmarkResult(NamedTuple):
    nc_latency: Latency
    profile: Profile
    """The whole of the modelled run."""


class Kernel:
    """A function under `jit` or one of its kin. `kernel[4, 2]` is the same kernel with a launch grid."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.func = function
        self._options: dict[str, Any] = {"mode": "auto"}
        self._grid: Factors = ()
        # The tracer's kernels, by target and rules. Every copy of this kernel shares them.
        self._traced: dict[Any, Any] = {}
        self._launched: Any = None
        # Shared with the copies that have a grid, so that their result can be read from this one.
        self._results: dict[str, BenchmarkResult] = {}

    def with_options(self, options: dict[str, Any]) -> "Kernel":
        other = copy.copy(self)
        other._options = {**self._options, **options}
        other._results = {}
        other._launched = other._kernel()
        return other

    def __getitem__(self, grid: Any) -> "Kernel":
        launched = copy.copy(self)
        launched._grid = tuple(spmd_dim(each).factors for each in (grid if isinstance(grid, tuple | list) else (grid,)))
        if cores_of(launched._grid) > 2:
            fail(f"a logical core has at most 2 cores, but the grid {grid!r} asks for {cores_of(launched._grid)}")
        launched._launched = launched._kernel()
        return launched

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @property
    def benchmark_result(self) -> BenchmarkResult:
        if "result" not in self._results:
            raise AttributeError("there is no benchmark_result until the kernel has been called under nki.benchmark")
        return self._results["result"]

    def _kernel(self) -> Any:
        """The tracer's kernel for these options and this grid."""
        options = self._options
        flag = re.search(r"--target[= ]+(\w+)", options.get("additional_compile_opt") or "")
        target = options.get("platform_target") or (flag and flag[1])
        rules = _Rules(self._grid, not options.get("force_auto_alloc"), options["mode"] == "simulation")
        if (target, rules) not in self._traced:
            function = functools.partial(_run_programs, self.func, tuple(rules))
            kernel = traced(functools.update_wrapper(function, self.func, updated=()), platform_target=target)
            kernel = simulate(kernel) if options["mode"] == "simulation" else kernel
            self._traced[target, rules] = kernel[cores_of(self._grid)]
        return self._traced[target, rules]

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """Compiles for these arguments, and does not run. `nt.tensor[shape, dtype]` stands for zeros."""
        args, kwargs = transformed(
            (args, kwargs), lambda value: type(value) is Placeholder, lambda each, _: np.zeros(each.shape, each.dtype)
        )
        return self._launched.compile(*args, **kwargs)

    def check(self, /, *args: Any, **kwargs: Any) -> Findings:
        """Short for `compile(...).check()`."""
        return self.compile(*args, **kwargs).check()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Short for `compile(...).profile()`."""
        return self.compile(*args, **kwargs).profile()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return self._launched(*args, **kwargs)
        if active.get() is not None:
            if self._grid:
                fail(f"a kernel cannot launch another with a grid; call {self.__name__}(...)")  # type: ignore[attr-defined]
            return self.func(*args, **kwargs)
        options = self._options
        mode = options["mode"]
        has_values = not any(type(each) is Placeholder for each in (*args, *kwargs.values()))
        saves = any(options.get(name) for name in _FILES)
        if mode not in ("benchmark", "profile") and has_values and not saves:
            return self._launched(*args, **kwargs)
        compiled = self.compile(*args, **kwargs)
        # Before the run, which may write the arguments.
        is_timed = mode == "benchmark" or (mode != "profile" and options.get("save_trace_name"))
        timing = compiled.profile() if is_timed else None
        if not has_values and mode not in ("benchmark", "profile", "baremetal"):
            fail("an argument has only a shape and a type, so the kernel can be timed but not run")
        returned = compiled.run() if has_values else None
        if mode == "profile":
            _save_profile(compiled, options)
        else:
            _save_files(compiled, timing, options)
        if timing is not None and mode == "benchmark":
            microseconds = round(timing.total_ns / 1000, 3)
            self._results["result"] = BenchmarkResult(Latency(microseconds), timing)
            name = getattr(self, "__name__", "kernel")
            print(f"opentrn: {name} takes {microseconds} us. This time is modelled, not measured.", file=sys.stderr)
        return returned


def _save_files(compiled: CompiledKernel, timing: Profile | None, options: dict[str, Any]) -> None:
    if folder := options.get("artifacts_dir"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        compiled.save(Path(folder, "file.neff"))
    if path := options.get("save_neff_name"):
        compiled.save(path)
    if timing is not None and (path := options.get("save_trace_name")):
        timing.save_ntff(path)


def _save_profile(compiled: CompiledKernel, options: dict[str, Any]) -> None:
    folder = Path(options.get("working_directory") or "")
    if not folder.is_absolute():
        fail(f"`working_directory` must be an absolute path, not {options.get('working_directory')!r}")
    neff = folder / (options.get("save_neff_name") or "file.neff")
    trace = folder / (options.get("save_trace_name") or "profile.ntff")
    if not options.get("overwrite") and (taken := [path for path in (neff, trace) if path.exists()]):
        fail(f"{taken[0]} exists already; pass overwrite=True, or choose another `working_directory`")
    reports = folder / "json_reports"
    reports.mkdir(parents=True, exist_ok=True)
    compiled.save(neff)
    every = options.get("profile_nth", 1)
    runs = f"--num-exec={options.get('num_execs', every)}", f"--profile-nth-exec={every}"
    subprocess.run(["neuron-profile", "capture", "-n", neff, "-s", trace, *runs], check=True)
    for path in [trace] if every == 1 else folder.glob(f"{glob.escape(trace.stem)}_exec_*.ntff"):
        report = "--output-format=json", f"--output-file={reports / path.stem}_profile_full.json"
        subprocess.run(["neuron-profile", "view", "-n", neff, "-s", path, *report], check=True)


def jit(func: Callable[..., Any] | None = None, mode: str | None = "auto", **options: Any) -> Any:
    """Makes a function a kernel. In every mode it is compiled to a NEFF, which the emulator runs."""
    if mode is not None and mode not in _MODES:
        fail(f"`mode` is {mode!r}, but must be one of {', '.join(_MODES)}")
    if func is None:
        return functools.partial(jit, mode=mode, **options)
    if not callable(func) or inspect.isclass(func):
        fail(f"it takes a function, not {func!r}")
    kernel = func if isinstance(func, Kernel) else Kernel(func)
    return kernel.with_options(options if mode is None else {**options, "mode": mode})


def baremetal(kernel: Callable[..., Any] | None = None, **options: Any) -> Any:
    """A kernel for NumPy arrays. `save_neff_name` and `save_trace_name` keep its NEFF and its modelled trace."""
    return jit(kernel, "baremetal", **options)


def benchmark(kernel: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Like `baremetal`, and a call leaves the modelled latency in `benchmark_result.nc_latency`."""
    return jit(kernel, "benchmark", **options)


def profile(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Like `baremetal`, and a call writes the NEFF, the modelled trace and its summary to `working_directory`."""
    return jit(func, "profile", **options)


def trace(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """A function that other kernels call, or that `simulate_kernel` runs."""
    return jit(func, "trace", **options)


def nki_jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """The first decorator for PyTorch, whose kernels write their results to arguments."""
    return jit(func, "torchxla", **options)


def simulate_kernel(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a kernel on NumPy arrays. A tensor that it prints shows its values."""
    return jit(kernel, "simulation", **dict.fromkeys(_FILES))(*args, **kwargs)

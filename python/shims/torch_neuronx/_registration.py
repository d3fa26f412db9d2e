"""Makes `neuron` PyTorch's accelerator, and fills the gaps in PyTorch's interface for devices written in Python."""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.utils import backend_registration

Function = TypeVar("Function", bound=Callable[..., Any])

_DEVICE = "opentrn._torch.device.dispatch"
# The device uses private parts of this release. An older one, such as `torch_xla` needs, must still import.
_OLDEST_PYTORCH = (2, 13)
_FIRST_UNTESTED_PYTORCH = (2, 17)
# Registrations last as long as their library.
_libraries: list[torch.library.Library] = []


def untraced(function: Function) -> Function:
    """`torch.compiler.disable`, without the second that importing Dynamo takes."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@functools.cache
def device() -> Any:
    """opentrn's side of the device: the package `opentrn._torch.device`, with all its modules."""
    importlib.import_module(_DEVICE).register()
    return sys.modules["opentrn._torch.device"]


def is_loaded() -> bool:
    return bool(device.cache_info().currsize)


@untraced
def _fallback(op: Any, /, *arguments: Any, **named: Any) -> Any:
    return device().dispatch.call(op, *arguments, **named)


def autoload() -> None:
    """What `import torch` calls. Importing the package is all that it takes."""


def _release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


@contextlib.contextmanager
def surviving_a_later_release() -> Iterator[None]:
    """A private part that has moved must not stop `import torch`. With a tested release the fault is ours."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if _release() < _FIRST_UNTESTED_PYTORCH:
            raise
        tested = "torch>={}.{},<{}.{}".format(*_OLDEST_PYTORCH, *_FIRST_UNTESTED_PYTORCH)
        warnings.warn(
            f"opentrn was not tested with PyTorch {torch.__version__}, and setting it up failed with {error!r}. "
            f"`pip install '{tested}'` gets one that works",
            stacklevel=3,
        )


@functools.cache
def register() -> None:
    if _release() < _OLDEST_PYTORCH:
        return
    from . import _safetensors, _unused, neuron

    # Another package may own the one slot that PyTorch has for such a device.
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        return
    _keep_backward_on_the_calling_thread()
    backend_registration._setup_privateuseone_for_python_backend("neuron", neuron)
    backend_registration._generate_storage_methods_for_privateuse1_backend("neuron")
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(_fallback, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # The emulator reads any memory as fast as pinned memory.
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_pin_memory", lambda tensor, _device=None: tensor.clone(), "CPU")
    _libraries.extend([everything, aten])
    neuron.random.extend_generator()
    _give_storages_an_allocator()
    _answer_for_the_accelerator(neuron)
    _keep_data_parallel_off_the_device()
    _safetensors.register()
    _unused.watch()


def _keep_backward_on_the_calling_thread() -> None:
    """Autograd starts a thread for each device that it finds at its first use, and then refuses to run after a fork.

    So it is used once before there is a device, and is never asked for that thread.
    """
    if not torch.cuda.device_count():
        torch.ones((), requires_grad=True, device="cpu").backward()
    run = torch.autograd.graph._engine_run_backward

    @functools.wraps(run)
    def run_here(*arguments: Any, **named: Any) -> Any:
        if not is_loaded():
            return run(*arguments, **named)
        with torch.autograd.set_multithreading_enabled(False):
            return run(*arguments, **named)

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run_here


def _keep_data_parallel_off_the_device() -> None:
    """`nn.DataParallel` would move a module here, and then call CUDA's `scatter`. With no device it just calls it."""
    module = sys.modules["torch.nn.parallel.data_parallel"]
    available = module._get_available_device_type
    module._get_available_device_type = lambda: None if available() == "neuron" else available()  # type: ignore[attr-defined]


def _give_storages_an_allocator() -> None:
    base = torch._C.StorageBase

    @untraced
    def new(cls: type, *arguments: Any, **named: Any) -> Any:
        if named.get("device") is None or torch.device(named["device"]).type != "neuron":
            return base.__new__(cls, *arguments, **named)
        return _on_device(arguments)

    @untraced
    def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage.device.type != "neuron":
            return base.resize_(storage, size)
        device().transfer.resize_storage(storage, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize


def _on_device(arguments: tuple[Any, ...]) -> torch.UntypedStorage:
    content = arguments[0] if arguments else 0
    make = torch.empty if isinstance(content, int) else torch.tensor
    with torch.utils._python_dispatch._disable_current_modes():
        return make(content, dtype=torch.uint8, device="neuron").untyped_storage()


def _answer_for_the_accelerator(neuron: ModuleType) -> None:
    def free_and_total(_index: int) -> tuple[int, int]:
        total = neuron.get_device_properties().total_memory
        return max(total - neuron.memory_allocated(), 0), total

    answers = {
        "synchronizeDevice": neuron.synchronize,
        "isAllocatorInitialized": is_loaded,
        "emptyCache": neuron.empty_cache,
        "emptyHostCache": neuron.empty_cache,
        "getDeviceStats": neuron.memory.memory_stats_as_nested_dict,
        "resetAccumulatedStats": neuron.reset_accumulated_memory_stats,
        "resetPeakStats": neuron.reset_peak_memory_stats,
        "getMemoryInfo": free_and_total,
    }
    for name, answer in answers.items():
        setattr(torch._C, f"_accelerator_{name}", answer)

"""The entry point through which JAX finds the platform `neuron`."""

import importlib.util
from typing import Any

PLATFORM = "neuron"
# Below the CPU's, so that it is the default only when it is asked for.
_PRIORITY = -100


def initialize() -> None:
    from jax._src import xla_bridge

    from .. import _native
    from . import plugin

    # The vendor's plugin has the same name, and a real chip behind it.
    if PLATFORM in xla_bridge._backend_factories or importlib.util.find_spec("libneuronxla"):
        return
    xla_bridge.register_plugin(PLATFORM, priority=_PRIORITY, c_api=_native.pjrt_api(plugin))
    # JAX starts every platform that it knows. One that nobody asked for must neither warn nor fail.
    registration = xla_bridge._backend_factories[PLATFORM]
    registration.experimental = False
    registration.fail_quietly = True


def traces_for_the_chip(arguments: Any) -> bool:
    """Whether some array among them is being traced, with our devices as the default."""
    import jax

    from ..nki._arguments import transformed

    tracers: list[Any] = []
    transformed(arguments, lambda value: isinstance(value, jax.core.Tracer), lambda value, _: tracers.append(value))
    device = jax.default_device.value
    return bool(tracers) and (getattr(device, "platform", device) or jax.default_backend()) == PLATFORM

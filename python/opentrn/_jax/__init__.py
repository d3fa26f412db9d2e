"""The entry point through which JAX finds the platform `neuron`."""

import importlib.util
from pathlib import Path
from typing import Any, NoReturn

PLATFORM = "neuron"
# Below the CPU's, so that it is the default only when it is asked for.
_PRIORITY = -100


def _has_vendors_plugin() -> bool:
    """It has the same name, and a real chip behind it. Our `libneuronxla` lies among the other shims."""
    spec = importlib.util.find_spec("libneuronxla")
    return spec is not None and not (spec.origin and any(Path(spec.origin).parents[1].glob("opentrn_plugins-*")))


def initialize() -> None:
    """JAX calls this in every process. A failure is kept for those that ask for the platform."""
    from jax.extend.backend import register_backend_factory

    from . import releases

    if _has_vendors_plugin():
        return
    try:
        _register()
    except releases.MOVED as error:
        refusal = releases.explained(error)

        def refuse() -> NoReturn:
            raise refusal

        register_backend_factory(PLATFORM, refuse, priority=_PRIORITY, fail_quietly=True)


def _register() -> None:
    import jax
    from jax._src import xla_bridge

    from .. import _pjrt
    from . import lowering, operations

    if PLATFORM in xla_bridge._backend_factories:
        return
    _pjrt.attach()
    xla_bridge.register_plugin(PLATFORM, priority=_PRIORITY, library_path=_pjrt.library_path())
    # JAX starts every platform that it knows. One that nobody asked for must neither warn nor fail.
    registration = xla_bridge._backend_factories[PLATFORM]
    registration.experimental = False
    registration.fail_quietly = True
    lowering.register()
    operations.register(PLATFORM)
    # JAX gives a callback its arguments on the CPU.
    if jax.config.values["jax_platforms"] == PLATFORM:
        jax.config.update("jax_platforms", f"{PLATFORM},cpu")


def traces_for_the_chip(arguments: Any) -> bool:
    """Whether some array among them is being traced, with our devices as the default."""
    import jax

    from ..nki._arguments import transformed

    tracers: list[Any] = []
    transformed(arguments, lambda value: isinstance(value, jax.core.Tracer), lambda value, _: tracers.append(value))
    device = jax.default_device.value
    return bool(tracers) and (getattr(device, "platform", device) or jax.default_backend()) == PLATFORM

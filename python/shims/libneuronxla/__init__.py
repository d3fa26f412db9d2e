"""The module through which `torch_xla` and JAX find Neuron's PJRT library. Here it leads to opentrn's."""

from opentrn import __version__, _pjrt
from opentrn._jax import initialize

__all__ = ["__version__", "configure_environment", "initialize"]


def configure_environment() -> None:
    _pjrt.attach()

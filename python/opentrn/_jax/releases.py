"""The releases of JAX that were tested. The plugin uses private parts of JAX, which any release may move."""

import functools
import warnings

from .._errors import UnsupportedError

OLDEST = (0, 10, 2)
FIRST_UNTESTED = (0, 13)
REQUIREMENT = "jax>={},<{}".format(*(".".join(map(str, release)) for release in (OLDEST, FIRST_UNTESTED)))
# What using a part that has moved raises.
MOVED = (ImportError, AttributeError, LookupError, TypeError)


def doubt() -> str | None:
    """What to tell the user, if the installed release is not among them."""
    from jaxlib import version

    if OLDEST <= version.__version_info__ < FIRST_UNTESTED:
        return None
    return f"opentrn was not tested with JAX {version.__version__}. `pip install '{REQUIREMENT}'` gets one that works"


@functools.cache
def warn_if_untested() -> None:
    if message := doubt():
        warnings.warn(message, stacklevel=1)


def explained(error: Exception) -> Exception:
    """With a tested release the fault is ours, and stays as it is."""
    message = doubt()
    return UnsupportedError(f"not supported: {message}. It failed with {error!r}") if message else error

"""The native tracer, `crates/python/src/nki`, under a name that can be imported from. `_core.pyi` describes it."""

import sys

from .. import _native

sys.modules[__name__] = _native.nki

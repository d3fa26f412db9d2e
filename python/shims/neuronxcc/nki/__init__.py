"""opentrn's first-generation NKI under the vendor's name. Each module is the same object under both."""

import sys

import nki  # noqa: F401  It says what to do if a package that opentrn needs is missing.
from opentrn.nki import _first
from opentrn.nki._first import *  # noqa: F403  For type checkers, which do not run what follows.

for _name, _module in list(sys.modules.items()):
    if _name.startswith(_first.__name__):
        sys.modules[_name.replace(_first.__name__, __name__)] = _module

"""`neuron_dtypes`, under its older name."""

import sys

import neuron_dtypes
from neuron_dtypes import *  # noqa: F403  For type checkers, which do not run what follows.

sys.modules[__name__] = neuron_dtypes

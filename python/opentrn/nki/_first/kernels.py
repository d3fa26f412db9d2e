"""`neuronxcc.nki.kernels`: the vendor's sample kernels, whose source is public as `nki_samples.reference`."""

import importlib
import sys

try:
    sys.modules[__name__] = importlib.import_module("nki_samples.reference")
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(
        "opentrn does not include the kernels of neuronxcc.nki.kernels. Put the `src` folder of "
        "aws-neuron/nki-samples, as of 2025, on PYTHONPATH, and they are taken from there.",
        name=__name__,
    ) from _missing

"""Runs a compiled graph on arrays as JAX has them."""

import numpy as np


def execute(model, inputs, shapes, **options):
    """A NEFF holds each array's bytes, under another type."""
    given = [np.ascontiguousarray(x).reshape(-1) for x in inputs if x.size]
    given = [x.view(spec.dtype).reshape(spec.shape) for x, spec in zip(given, model.inputs, strict=True)]
    outputs = model.run(given, **options)
    arrays = iter(outputs[spec.name].reshape(-1) for spec in model.outputs)
    return [next(arrays).view(x.dtype).reshape(x.shape) if x.size else np.zeros(x.shape, x.dtype) for x in shapes]

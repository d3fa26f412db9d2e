"""Tensors into and out of a NEFF, read and written with none of the product's code."""

import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from .clock import timed
from .command import Failure, call

Tensors = dict[str, np.ndarray]
Signature = dict[str, tuple[np.dtype, tuple[int, ...]]]


class Problem(NamedTuple):
    hlo: bytes
    inputs: Tensors
    expected: Tensors


def numbered(role: str, values: Iterable[np.ndarray]) -> Tensors:
    """By the names that a NEFF gives a graph's parameters or results, for the role `input` or `output`."""
    return {f"{role}{n}": np.asarray(value) for n, value in enumerate(values)}


def save(file: Path, tensors: Tensors) -> None:
    save_file({name: np.asarray(value, order="C") for name, value in tensors.items()}, file)


def signatures(neff: Path) -> tuple[Signature, Signature]:
    """Inputs and outputs. Read as the vendor's files lay it out, so a NEFF in a private layout fails here."""
    try:
        with tarfile.open(fileobj=io.BytesIO(neff.read_bytes()[1024:])) as tar:
            graph = json.load(tar.extractfile("neff.json") or io.BytesIO())
        dtypes = graph["attrs"]["dltype"][1]
        shapes = graph["attrs"]["shape"][1]
        inputs: Signature = {}
        outputs: Signature = {}
        for n, node in enumerate(graph["nodes"]):
            for row, name in enumerate(node["output_names"], graph["node_row_ptr"][n]):
                (inputs if n in graph["arg_nodes"] else outputs)[name] = (np.dtype(dtypes[row]), tuple(shapes[row]))
        return inputs, outputs
    except (OSError, KeyError, TypeError, ValueError, tarfile.TarError) as error:
        raise Failure(f"not a NEFF as the vendor writes them: {error!r}") from None


def input_signature(neff: Path) -> Signature:
    return signatures(neff)[0]


def as_declared(value: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """A NEFF declares pred as uint8, s64 as pairs of int32, and may narrow f64 to f32."""
    if value.dtype == np.float64 and dtype == np.float32 and value.size == np.prod(shape):
        value = value.astype(dtype)
    if value.nbytes != dtype.itemsize * np.prod(shape):
        raise Failure(f"{value.dtype}{list(value.shape)} is declared as {dtype}{list(shape)}")
    return np.frombuffer(value.tobytes(), dtype).reshape(shape)


def save_inputs(file: Path, neff: Path, inputs: Tensors) -> None:
    declared = input_signature(neff)
    if unknown := declared.keys() - inputs.keys():
        raise Failure(f"unexpected input names {sorted(unknown)[:3]}")
    save(file, {name: as_declared(inputs[name], *spec) for name, spec in declared.items()})


def run(neff: Path, inputs: Tensors, scratch: Path) -> tuple[Tensors, float]:
    """Returns the outputs, and the seconds that the whole process took."""
    source = scratch / "in.safetensors"
    result = scratch / "out.safetensors"
    result.unlink(missing_ok=True)
    save_inputs(source, neff, inputs)
    _, cost = timed(call, "run", neff, "--inputs", source, "--outputs", result)
    outputs = load_file(result)
    _, declared = signatures(neff)
    for name, value in outputs.items():
        if (value.dtype, value.shape) != declared.get(name):
            raise Failure(f"{name} is {value.dtype}{list(value.shape)}, but is declared as {declared.get(name)}")
    return outputs, cost.seconds

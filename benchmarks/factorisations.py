"""CPU seconds to compile and to emulate an FFT, QR, eigh and SVD, beside NumPy's, with the error against float64.

usage: python -m benchmarks factorisations [SIZE]
"""

import sys
import warnings
from collections.abc import Callable

import numpy as np
import opentrn
from opentrn._native import Graph, Value

from conformance.clock import timed


def factors(x: Value, target: str, *shapes: tuple[int, ...]) -> list[Value]:
    return x.graph.emit_tuple("custom-call", [("f32", shape) for shape in shapes], x, custom_call_target=target)


def spectrum(x: Value) -> list[Value]:
    return [x.graph.emit("fft", "c64", None, x, fft_type="RFFT", fft_length=x.shape).unary("abs")]


def main(size: int) -> None:
    warnings.simplefilter("ignore", opentrn.PortabilityWarning)
    matrix = np.random.default_rng(0).normal(size=(size, size)).astype("f4")
    matrix += matrix.T
    square = matrix.shape
    # Each has the position of the result that is compared, and that result from NumPy.
    cases: dict[str, tuple[Callable[[Value], list[Value]], int, Callable[[np.ndarray], np.ndarray]]] = {
        "rfft2": (spectrum, 0, lambda a: abs(np.fft.rfft2(a))),
        "qr": (lambda x: factors(x, "Qr", square, (size,)), 0, lambda a: np.linalg.qr(a, "raw")[0].T),
        "eigh": (lambda x: factors(x, "Eigh", square, (size,)), 1, lambda a: np.linalg.eigh(a)[0]),
        "svd": (lambda x: factors(x, "OpentrnSvd", (size,), square, square), 0, lambda a: np.linalg.svd(a)[1]),
    }
    for name, (build, position, reference) in cases.items():
        graph = Graph()
        model, compiling = timed(opentrn.compile, graph.text(name, build(graph.parameter("f32", square))))
        outputs, running = timed(model.run, [matrix])
        exact, native = timed(reference, matrix.astype("f8"))
        error = abs(outputs[model.outputs[position].name] - exact).max() / abs(exact).max()
        ours = f"compile {compiling.cpu_seconds:.2f} s, run {running.cpu_seconds:.3f} s"
        print(f"{name:6} {ours}, NumPy {native.cpu_seconds:.4f} s, error {error:.1e}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 256)

"""How time and memory grow when a job is ten times as large.

usage: python -m benchmarks scaling

Each command runs on a stack of dense layers, which grows in one of three ways. Times are the processor's, for the whole
process on one thread, and the least of three runs.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

from conformance.clock import least
from conformance.command import call, peak_bytes

WIDTH = 256
GROWTH = {
    "layers": {"layers": 200, "rows": 512, "steps": 1},
    "rows": {"layers": 2, "rows": 32768, "steps": 1},
    "steps": {"layers": 4, "rows": 128, "steps": 200},
}


def graph(layers: int, rows: int, steps: int) -> str:
    """Each layer has its own weights, and ends in a softmax. With several steps, a loop repeats them all."""
    x = f"f32[{rows},{WIDTH}]"
    w = f"f32[{WIDTH},{WIDTH}]"
    state = f"(s32[], {x}, {', '.join([w] * layers)})"
    body = ["zero = f32[] constant(0)"]
    for n in range(layers):
        body += [
            f"p{n} = {x} dot(x{n}, w{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
            f"t{n} = {x} tanh(p{n})",
            f"e{n} = {x} exponential(t{n})",
            f"s{n} = f32[{rows}] reduce(e{n}, zero), dimensions={{1}}, to_apply=sum",
            f"b{n} = {x} broadcast(s{n}), dimensions={{0}}",
            f"x{n + 1} = {x} divide(e{n}, b{n})",
        ]
    arguments = [("x0", x), *((f"w{n}", w) for n in range(layers))]
    parameters = [f"{name} = {shape} parameter({n})" for n, (name, shape) in enumerate(arguments)]
    weights = ", ".join(name for name, _ in arguments[1:])
    counter = [f"state = {state} parameter(0)", "i = s32[] get-tuple-element(state), index=0"]
    parts = {"sum": ["a = f32[] parameter(0)", "b = f32[] parameter(1)", "ROOT c = f32[] add(a, b)"]}
    if steps > 1:
        parts["more"] = [*counter, f"n = s32[] constant({steps})", "ROOT go = pred[] compare(i, n), direction=LT"]
        parts["step"] = [
            *counter,
            *(f"{name} = {shape} get-tuple-element(state), index={n}" for n, (name, shape) in enumerate(arguments, 1)),
            *body,
            "one = s32[] constant(1)",
            "next = s32[] add(i, one)",
            f"ROOT result = {state} tuple(next, x{layers}, {weights})",
        ]
        body = [
            "zero = s32[] constant(0)",
            f"first = {state} tuple(zero, x0, {weights})",
            f"last = {state} while(first), condition=more, body=step",
            f"x{layers} = {x} get-tuple-element(last), index=1",
        ]
    parts["ENTRY main"] = [*parameters, *body[:-1], "ROOT " + body[-1]]
    return "HloModule stack\n" + "".join(name + " {\n" + "\n".join(lines) + "\n}\n" for name, lines in parts.items())


def cost(*arguments: object, status: int = 0) -> tuple[float, float]:
    """Seconds and peak MB."""
    seconds = least(partial(call, *arguments, statuses=[status])).cpu_seconds
    return seconds, peak_bytes(*arguments, statuses=[status]) / 1e6


def costs(folder: Path, sizes: dict[str, int]) -> dict[str, tuple[float, float]]:
    hlo = folder / "stack.hlo"
    neff = folder / "stack.neff"
    hlo.write_text(graph(**sizes))
    return {
        "compile": cost("compile", hlo, "--target", "trn2", "--output", neff),
        # The run stops, as a faulty one, at its second instruction.
        "load": cost("run", neff, "--random-inputs", "--max-steps", 1, status=1),
        "run": cost("run", neff, "--random-inputs"),
        "check": cost("check", neff),
        "profile": cost("profile", neff),
    }


def main() -> None:
    os.environ["OPENTRN_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        for name, sizes in GROWTH.items():
            usual, large = (costs(Path(folder), {**sizes, name: factor * sizes[name]}) for factor in (1, 10))
            print(f"{sizes[name]} to {10 * sizes[name]} {name}")
            for command, (seconds, peak) in large.items():
                times = seconds / usual[command][0]
                memory = peak / usual[command][1]
                print(f"  {command:8} {seconds:6.2f} s ({times:4.1f}x) {peak:6.0f} MB ({memory:4.1f}x)", flush=True)


if __name__ == "__main__":
    main()

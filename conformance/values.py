"""The checks of what programs compute."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from . import corpus, language_models, programs, references, stablehlo_suite, tensors
from .command import Failure, call, compile_hlo, profile
from .corpus import Case
from .running import Run, Tally
from .tensors import Problem


def require_match(neff: Path, case: Case, scratch: Path, tolerance: float) -> float:
    """Returns the seconds that the run took."""
    inputs, expected = references.problem(case)
    outputs, seconds = tensors.run(neff, inputs, scratch)
    compared = {name: value for name, value in expected.items() if name not in case.get("tied", ())}
    require_within(references.error(outputs, compared), tolerance)
    return seconds


def require_within(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise Failure(f"relative error {error:.2g}, tolerance {tolerance}")


def require_agreement(problem: Problem, run: Run) -> None:
    neff = run.compile(problem.hlo)
    outputs, _ = tensors.run(neff, problem.inputs, run.scratch)
    if not references.agree(outputs, problem.expected):
        raise Failure("wrong values")


def require_llama(neff: Path, case: Case, scratch: Path) -> None:
    ranks, expected = language_models.problem(case)
    errors = map(references.error, language_models.run(neff, ranks, scratch), expected)
    require_within(max(errors), case["tolerance"])


def require_lively(file: Path, scratch: Path) -> None:
    """With no reference: the sanitizer is silent, and the outputs are finite and depend on the inputs."""
    saved = scratch / "out.safetensors"
    results = []
    for seed in (0, 1):
        call("run", file, "--random-inputs", "--seed", seed, "--outputs", saved)
        results.append(np.concatenate([value.astype(float).ravel() for value in load_file(saved).values()]))
    if not np.isfinite(results).all() or np.array_equal(results[0], results[1]):
        raise Failure("the outputs are not finite, or ignore the inputs")
    call("check", file)


def emulate(run: Run) -> bool:
    tally = Tally()
    for case in run.cases:
        neff = corpus.path(case, "neff")
        if case["status"] == "unjudged":
            with tally.attempt("runs to the end", case["id"]):
                call("run", neff, "--random-inputs", "--outputs", run.scratch / "out.safetensors")
        elif case["status"] != "miscompiled":
            with tally.attempt(case["family"] + " (open)" * (case["status"] == "open"), case["id"]):
                require_match(neff, case, run.scratch, case["tolerance"])
    return tally.close()


def compiled(run: Run) -> bool:
    tally = Tally()
    for case in run.cases:
        with tally.attempt(case["family"], case["id"]):
            neff = run.compile(corpus.graph(case))
            require_match(neff, case, run.scratch, case["fp32_tolerance"])
    return tally.close()


def generated(run: Run) -> bool:
    tally = Tally()
    for name in (name for name in programs.PROGRAMS if name.startswith(run.only)):
        with tally.attempt(name, name):
            require_agreement(programs.problem(name), run)
    return tally.close()


def stablehlo(run: Run, are_complex: bool = False) -> bool:
    tally = Tally()
    for file in [file for file in stablehlo_suite.files(are_complex) if run.only in file.stem][:: run.every]:
        with tally.attempt(stablehlo_suite.operation(file), file.stem):
            require_agreement(stablehlo_suite.problem(file), run)
    return tally.close()


def models(run: Run) -> bool:
    tally = Tally()
    for case in run.cases:
        with tally.attempt(case["family"], case["id"]):
            match case["family"]:
                case "llama":
                    require_llama(corpus.path(case, "neff"), case, run.scratch)
                case "graph":
                    compile_hlo(corpus.graph(case), run.scratch, "trn1")
                case "calm":
                    # It has 10 GiB of weights for each rank, so it is not run.
                    profile(corpus.path(case, "neff"), case["ranks"])
                case _:
                    require_lively(corpus.path(case, "neff"), run.scratch)
    return tally.close()


def save_inputs(run: Run) -> bool:
    for case in run.cases:
        file = Path(f"{case['id']}.safetensors")
        tensors.save_inputs(file, corpus.path(case, "neff"), references.problem(case)[0])
        print(file)
    return bool(run.cases)

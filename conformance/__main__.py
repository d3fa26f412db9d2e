"""Exits with 0 where the check meets its target, 1 where not, 2 for a bad option and 3 if its files are absent."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import corpus, language_models, modelled, speed, values, verdicts, workloads, xla
from .command import Failure
from .corpus import Case
from .running import Run

ABSENT = 3


class Check(NamedTuple):
    function: Callable[[Run], bool]
    cases: Sequence[Case] = ()
    other_files: Sequence[Path] = ()


CHECKS = {
    "emulate": Check(values.emulate, corpus.PROGRAMS),
    "models": Check(values.models, corpus.MODELS),
    "compile": Check(values.compiled, corpus.GRAPHS),
    "programs": Check(values.generated),
    "stablehlo": Check(values.stablehlo, other_files=[corpus.STABLEHLO]),
    "stablehlo-complex": Check(partial(values.stablehlo, are_complex=True), other_files=[corpus.STABLEHLO]),
    "inputs": Check(values.save_inputs, corpus.PROGRAMS),
    "verify": Check(verdicts.verify, corpus.GRAPHS),
    "verify-models": Check(verdicts.verify_models, corpus.MODEL_GRAPHS),
    "sanitize": Check(verdicts.sanitize, corpus.REQUIRED),
    "hazards": Check(verdicts.hazards, corpus.REQUIRED),
    "speed": Check(speed.emulation, corpus.BENCHMARKS),
    "memory": Check(speed.memory, corpus.LARGE),
    "throughput": Check(speed.throughput),
    "compile-speed": Check(speed.compilation, corpus.REQUIRED_GRAPHS),
    "profile-speed": Check(speed.profiling, corpus.BENCHMARKS),
    "timing": Check(modelled.timing, corpus.TRACED),
    "estimate": Check(modelled.estimate, corpus.GRAPHS),
    "quality": Check(modelled.quality, corpus.REQUIRED_GRAPHS),
    "model-quality": Check(modelled.model_quality, corpus.LLAMAS),
    "roofline": Check(modelled.roofline),
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("check", choices=["get", *CHECKS])
    parser.add_argument("--only", default="", help="how a case's id, family or name starts; part of a StableHLO name")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth case")
    parser.add_argument("--quick", action="store_true", help="leave out the large cases")
    parser.add_argument("--target", default="trn2", help="the chip to compile for")
    parser.add_argument("--lnc", type=int, default=1, help="the physical cores to compile for")
    parser.add_argument("--size", type=workloads.parse, help="width,hidden,heads,kv_heads,head,tokens,vocabulary")
    parser.add_argument("--clones", type=Path, default=corpus.HOME / "clones", help="get: where git clones are kept")
    parser.add_argument("--server", default="https://github.com", help="get: where the others are cloned from")
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every takes 1 or more")
    return options


def main() -> int:
    options = arguments()

    def is_chosen(case: Case) -> bool:
        is_named = case["id"].startswith(options.only) or case["family"].startswith(options.only)
        return is_named and not (options.quick and case["large"])

    if options.check == "get":
        cases = [*filter(is_chosen, corpus.PROGRAMS + corpus.MODELS)]
        try:
            corpus.get(cases, options.clones, options.server, with_stablehlo="stablehlo".startswith(options.only))
        except subprocess.CalledProcessError as failure:
            print(f"git failed, and what was copied before that stays:\n{failure.stderr.decode()}", file=sys.stderr)
            return ABSENT
        print(f"{len(cases)} cases in {corpus.HOME}")
        return 0
    check = CHECKS[options.check]
    cases = [*filter(is_chosen, check.cases)][:: options.every]
    needed = [file for case in cases for file in corpus.files(case).values()]
    if not all(file.exists() for file in [*needed, *check.other_files]):
        print(f"{corpus.HOME} lacks the files of `{options.check}`. `python -m conformance get` brings them")
        return ABSENT
    xla.start(devices=language_models.MOST_RANKS if any(case in corpus.LLAMAS for case in cases) else 1)
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(cases, Path(scratch), options.only, options.every, options.target, options.lnc, options.size)
        try:
            return 0 if check.function(run) else 1
        except Failure as failure:
            print(failure)
            return 1
        except statistics.StatisticsError:
            print("no case of this check was selected")
            return 2


if __name__ == "__main__":
    sys.exit(main())

"""python -m conformance CHECK: exits with 0 where the check meets its target, 1 where not, and 2 if it cannot run."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import corpus, language_models, modelled, speed, values, workloads, xla
from .corpus import Case
from .product import Failure
from .running import Run


class Check(NamedTuple):
    function: Callable[[Run], bool]
    cases: list[Case]


CHECKS = {
    "emulate": Check(values.emulate, corpus.PROGRAMS),
    "compile": Check(values.compiled, corpus.PROGRAMS),
    "programs": Check(values.generated, []),
    "stablehlo": Check(values.stablehlo, []),
    "models": Check(values.models, corpus.MODELS),
    "inputs": Check(values.save_inputs, corpus.PROGRAMS),
    "speed": Check(speed.emulation, corpus.PROGRAMS),
    "compile-speed": Check(speed.compilation, corpus.PROGRAMS),
    "throughput": Check(speed.throughput, []),
    "timing": Check(modelled.timing, corpus.PROGRAMS),
    "quality": Check(modelled.quality, corpus.PROGRAMS),
    "model-quality": Check(modelled.model_quality, corpus.MODELS),
    "roofline": Check(modelled.roofline, []),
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
    parser.add_argument("--skip-absent", action="store_true", help="with no corpus, say so and exit with 0")
    parser.add_argument("--clones", type=Path, default=corpus.HOME / "clones", help="get: where git clones are kept")
    parser.add_argument("--server", default="https://github.com", help="get: where the others are cloned from")
    return parser.parse_args()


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
            return 2
        print(f"{len(cases)} cases in {corpus.HOME}")
        return 0
    check = CHECKS[options.check]
    cases = [*filter(is_chosen, check.cases)][:: options.every]
    needed = [file for case in cases for file in corpus.files(case).values()]
    if not all(file.exists() for file in needed + [corpus.STABLEHLO] * (options.check == "stablehlo")):
        print(f"skipped `{options.check}`: {corpus.HOME} lacks its files. `python -m conformance get` brings them")
        return 0 if options.skip_absent else 2
    xla.start(devices=language_models.MOST_RANKS if check.cases is corpus.MODELS else 1)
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

"""The checks of speed on this computer, each beside a native peer in the same run."""

import dataclasses
import json
import sys
import timeit
from collections import defaultdict

from . import corpus, product, references, workloads, xla
from .running import Run, conclude
from .values import require_match

REPEATS = 3
# The most for the geometric mean and for the worst case, as ratios to XLA's time.
THROUGHPUT_TARGETS = {"layers": (1.5, 6), "operations": (4, 25)}


def emulation(run: Run) -> bool:
    ratios = []
    for case in (case for case in run.cases if case.get("benchmark")):
        native, peer = references.native(case)
        neff = corpus.path(case, "neff")
        ours = min(require_match(neff, case, run.scratch, case["tolerance"]) for _ in range(REPEATS))
        theirs = min(timeit.repeat(native, number=1, repeat=REPEATS))
        ratios.append(ours / theirs)
        print(f"{case['id']} {case['family']}: {ours:.3f} s, {peer} {theirs:.3f} s, {ratios[-1]:.2f}x", flush=True)
    return conclude(ratios, "the native time", 1.2 if run.only.startswith("conv") else 1)


def compilation(run: Run) -> bool:
    ratios = []
    for case in (case for case in run.cases if "hlo" in case and case["status"] == "required"):
        hlo = corpus.path(case, "hlo").read_bytes()
        arguments = list(references.problem(case)[0].values())
        neff, ours = run.compile(hlo)
        require_match(neff, case, run.scratch, case["fp32_tolerance"])
        start = timeit.default_timer()
        xla.bind_hlo(hlo, arguments)
        theirs = timeit.default_timer() - start
        ratios.append(ours / theirs)
        print(f"{case['id']} {case['family']}: {ours:.3f} s, XLA CPU {theirs:.3f} s", flush=True)
    return conclude(ratios, "XLA CPU's compile time", 0.1)


def throughput(run: Run) -> bool:
    size = ",".join(map(str, dataclasses.astuple(run.size or workloads.LAPTOP)))
    printed, _ = product.call("exec", "--", sys.executable, "-m", "conformance.warm_calls", size, run.only)
    ratios = defaultdict(list)
    are_right = True
    for row in map(json.loads, printed.splitlines()):
        ratio = row["ours"] / row["xla"]
        ratios[row["group"]].append(ratio)
        are_right &= row["right"]
        times = f"{1000 * row['ours']:.1f} ms, XLA CPU {1000 * row['xla']:.2f} ms, {ratio:.2f}x"
        print(f"{row['name']}: {times}{'' if row['right'] else ', WRONG VALUES'}")
    met = [conclude(each, f"XLA CPU on {group}", *THROUGHPUT_TARGETS[group]) for group, each in ratios.items()]
    return bool(met) and all(met) and are_right

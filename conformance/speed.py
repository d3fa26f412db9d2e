"""The checks of time and memory on this computer. Each time is beside a peer's in the same run."""

import dataclasses
import json
import sys
from collections import defaultdict

from . import corpus, references, workloads, xla
from .clock import REPEATS, least, timed
from .command import call, peak_bytes, profile, tensor_bytes
from .running import Run, conclude
from .values import require_match

# The most for the geometric mean and for the worst case, as ratios to XLA's time.
THROUGHPUT_TARGETS = {"layers": (1.5, 6), "operations": (4, 25)}
MOST_BYTES_BEYOND_TENSORS = 300e6


def emulation(run: Run) -> bool:
    ratios = []
    for case in run.cases:
        native, peer = references.native(case)
        neff = corpus.path(case, "neff")
        ours = min(require_match(neff, case, run.scratch, case["tolerance"]) for _ in range(REPEATS))
        theirs = least(native).seconds
        ratios.append(ours / theirs)
        print(f"{case['id']} {case['family']}: {ours:.3f} s, {peer} {theirs:.3f} s, {ratios[-1]:.2f}x", flush=True)
    return conclude(ratios, "the native time", 1.2 if run.only.startswith("conv") else 1)


def memory(run: Run) -> bool:
    beyond = []
    for case in run.cases:
        neff = corpus.path(case, "neff")
        own = tensor_bytes(neff)
        beyond.append(peak_bytes("run", neff, "--random-inputs", "--outputs", run.scratch / "out.safetensors") - own)
        print(f"{case['id']} {case['family']}: {own / 1e6:.0f} MB of tensors, {beyond[-1] / 1e6:.0f} more", flush=True)
    print(f"at most {max(beyond, default=0) / 1e6:.0f} MB beyond the tensors, over {len(beyond)} programs")
    return bool(beyond) and max(beyond) <= MOST_BYTES_BEYOND_TENSORS


def compilation(run: Run) -> bool:
    ratios = []
    for case in run.cases:
        hlo = corpus.graph(case)
        arguments = list(references.problem(case)[0].values())
        neff, ours = timed(run.compile, hlo)
        require_match(neff, case, run.scratch, case["fp32_tolerance"])
        _, theirs = timed(xla.bind_hlo, hlo, arguments)
        ratios.append(ours.seconds / theirs.seconds)
        print(f"{case['id']} {case['family']}: {ours.seconds:.3f} s, XLA CPU {theirs.seconds:.3f} s", flush=True)
    return conclude(ratios, "XLA CPU's compile time", 0.1)


def profiling(run: Run) -> bool:
    ratios = []
    for case in run.cases:
        neff = corpus.path(case, "neff")
        profiled = least(profile, neff).seconds
        ran = least(call, "run", neff, "--random-inputs", "--outputs", run.scratch / "out.safetensors").seconds
        ratios.append(profiled / ran)
        print(f"{case['id']} {case['family']}: profile {profiled:.3f} s, run {ran:.3f} s", flush=True)
    return conclude(ratios, "the time of `run`", 1)


def throughput(run: Run) -> bool:
    size = ",".join(map(str, dataclasses.astuple(run.size or workloads.LAPTOP)))
    printed = call("exec", "--", sys.executable, "-m", "conformance.warm_calls", size, run.only)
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

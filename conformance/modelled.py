"""The checks of modelled time: against traces from chips, the compiler's estimate, the vendor's code, the roofline."""

import json
import statistics
from collections import defaultdict

from . import corpus, workloads
from .command import call, compile_hlo, profile
from .running import Run, conclude, conclude_errors
from .values import require_llama, require_match

# With `--auto-cast matmult`, since deep training graphs amplify bf16's rounding.
ROUNDING_SLACK = 3
VENDORS = "the modelled time of the vendor's code"


def timing(run: Run) -> bool:
    errors = defaultdict(list)
    for case in run.cases:
        modelled = profile(corpus.path(case, "neff"))["compute_span_ns"]
        errors[case["program"]].append(abs(modelled / case["compute_span_ns"] - 1))
        print(f"{case['id']} {case['family']}: modelled {modelled:.0f} ns, hardware {case['compute_span_ns']} ns")
    return conclude_errors([statistics.mean(each) for each in errors.values()], "programs", 0.05)


def estimate(run: Run) -> bool:
    neff = run.scratch / "graph.neff"
    report = run.scratch / "report.json"
    errors = []
    for case in run.cases:
        flags = ["--target", case["target"], "--auto-cast", "matmult"]
        call("compile", corpus.path(case, "hlo"), *flags, "--output", neff, "--report", report)
        estimated = json.loads(report.read_text())["estimated_ns"]
        modelled = profile(neff)["total_ns"]
        errors.append(abs(estimated / modelled - 1))
        print(f"{case['id']} {case['family']}: estimated {estimated:.0f} ns, modelled {modelled:.0f} ns", flush=True)
    return conclude_errors(errors, "graphs", 0.1)


def quality(run: Run) -> bool:
    ratios = defaultdict(list)
    for case in run.cases:
        ours = compile_hlo(corpus.graph(case), run.scratch, case["target"], "matmult")
        require_match(ours, case, run.scratch, ROUNDING_SLACK * case["tolerance"])
        ratios[case["family"]].append(profile(ours)["total_ns"] / profile(corpus.path(case, "neff"))["total_ns"])
    means = {family: statistics.geometric_mean(each) for family, each in ratios.items()}
    for family, mean in means.items():
        print(f"{family}: {mean:.2f}x")
    return conclude([*means.values()], VENDORS, 0.9, 1.25)


def model_quality(run: Run) -> bool:
    ratios = []
    for case in run.cases:
        ours = compile_hlo(corpus.graph(case), run.scratch, case["target"])
        require_llama(ours, case, run.scratch)
        own, vendors = (profile(neff, case["ranks"])["total_ns"] for neff in (ours, corpus.path(case, "neff")))
        ratios.append(own / vendors)
        print(f"{case['id']} {case['layers']} layers on {case['ranks']} ranks: {ratios[-1]:.2f}x", flush=True)
    return conclude(ratios, VENDORS, 0.9, 1.1)


def roofline(run: Run) -> bool:
    """Values are checked by `throughput`, at sizes that a CPU can run."""
    ratios = []
    for name, workload in workloads.layers(run.size or workloads.CHIP).items():
        if name.startswith(run.only):
            least = workload.least_ns() / run.cores
            ratios.append(profile(compile_hlo(workload.hlo(), run.scratch, cores=run.cores))["total_ns"] / least)
            print(f"{name}: {ratios[-1]:.2f}x {least / 1000:.0f} us", flush=True)
    return conclude(ratios, "the roofline", 1.35 if run.cores == 1 else 1.6, 3)

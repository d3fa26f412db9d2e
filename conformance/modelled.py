"""The checks of modelled time: against traces from chips, the vendor's code, and the roofline."""

import statistics
from collections import defaultdict

import jax

from . import corpus, product, workloads, xla
from .running import Run, conclude
from .values import require_llama, require_match

# Of one trn2 core, in bf16.
PEAK_FLOPS_PER_NS = 78643.2
PEAK_BYTES_PER_NS = 420
# With `--auto-cast matmult`, since deep training graphs amplify bf16's rounding.
ROUNDING_SLACK = 3
VENDORS = "the modelled time of the vendor's code"


def timing(run: Run) -> bool:
    errors = defaultdict(list)
    for case in (case for case in run.cases if "compute_span_ns" in case):
        modelled = product.profile(corpus.path(case, "neff"))["compute_span_ns"]
        errors[case["program"]].append(abs(modelled / case["compute_span_ns"] - 1))
        print(f"{case['id']} {case['family']}: modelled {modelled:.0f} ns, hardware {case['compute_span_ns']} ns")
    by_program = [statistics.mean(each) for each in errors.values()]
    mean = statistics.mean(by_program)
    print(f"mean error {mean:.1%}, worst {max(by_program):.1%} over {len(by_program)} programs")
    return mean <= 0.05


def quality(run: Run) -> bool:
    ratios = defaultdict(list)
    for case in (case for case in run.cases if "hlo" in case and case["status"] == "required"):
        ours, _ = product.compile_hlo(corpus.path(case, "hlo").read_bytes(), case["target"], run.scratch, "matmult")
        require_match(ours, case, run.scratch, ROUNDING_SLACK * case["tolerance"])
        own, vendors = (product.profile(neff)["total_ns"] for neff in (ours, corpus.path(case, "neff")))
        ratios[case["family"]].append(own / vendors)
    means = {family: statistics.geometric_mean(each) for family, each in ratios.items()}
    for family, mean in means.items():
        print(f"{family}: {mean:.2f}x")
    return conclude([*means.values()], VENDORS, 0.9, 1.25)


def model_quality(run: Run) -> bool:
    ratios = []
    for case in (case for case in run.cases if case["family"] == "llama"):
        ours, _ = product.compile_hlo(corpus.path(case, "hlo").read_bytes(), case["target"], run.scratch)
        require_llama(ours, case, run.scratch)
        own, vendors = (product.profile(neff, case["ranks"])["total_ns"] for neff in (ours, corpus.path(case, "neff")))
        ratios.append(own / vendors)
        print(f"{case['id']} {case['layers']} layers on {case['ranks']} ranks: {ratios[-1]:.2f}x", flush=True)
    return conclude(ratios, VENDORS, 0.9, 1.1)


def roofline(run: Run) -> bool:
    """Values are checked by `throughput`, at sizes that a CPU can run."""
    ratios = []
    for name, workload in workloads.layers(run.size or workloads.CHIP).items():
        if not name.startswith(run.only):
            continue
        lowered = jax.jit(workload.function, donate_argnums=workload.in_place).lower(*workload.parameters)
        hlo = xla.hlo_from_stablehlo(lowered.as_text())
        neff, seconds = product.compile_hlo(hlo, "trn2", run.scratch, cores=run.cores)
        least = max(workload.flops / PEAK_FLOPS_PER_NS, workload.least_bytes() / PEAK_BYTES_PER_NS) / run.cores
        ratios.append(product.profile(neff)["total_ns"] / least)
        print(f"{name}: {ratios[-1]:.2f}x {least / 1000:.0f} us, compiled in {seconds:.2f} s", flush=True)
    return conclude(ratios, "the roofline", 1.35 if run.cores == 1 else 1.6, 3)

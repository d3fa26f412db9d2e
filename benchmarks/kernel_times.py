"""Modelled times of public NKI kernels, compiled from their own source, against what their authors measured on chips.

usage: python -m benchmarks kernel-times CLONES [kernels] [kda] [library] [--only TEXT] [--every N]

CLONES holds git clones with full history, as `owner/name` or `owner+name/repo`; a missing one is named. Both the
kernels and their times are read from those. The kernels are traced, which runs their Python, but never executed.
"""

import argparse
import csv
import importlib.util
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import opentrn

from conformance import corpus

# The SDK's last Mamba source whose loops are as they were when its tutorial's times were published (72825d50).
MAMBA_AS_MEASURED = "2086a70a"
# What nki-autotune's utilisations are shares of: 128 x 128 products a cycle at 2.4 GHz.
PEAK_FLOPS_PER_US = 2 * 128 * 128 * 2400
# Modelled times this near each other rank nothing.
TIE = 1.005


class Point(NamedTuple):
    group: str
    """Only times of one group are compared with each other."""
    name: str
    chip_us: float
    modelled_us: float

    @property
    def error(self) -> float:
        return self.modelled_us / self.chip_us - 1


class Sources:
    def __init__(self, clones: Path, scratch: Path, only: str, keep: Path | None) -> None:
        self.clones = clones
        self.scratch = scratch
        self.only = only
        self.keep = keep

    def export(self, repository: str, *paths: str, commit: str = "HEAD") -> Path:
        """A folder with these paths of a commit."""
        clone = corpus.find_clone(repository, self.clones)
        if clone is None:
            sys.exit(f"clone {repository} into {self.clones / repository}")
        folder = self.scratch / repository / commit
        corpus.export(clone, folder, commit, *paths)
        return folder

    def point(self, group: str, name: str, chip_us: float, kernel: Any, *inputs: Any, chip: str = "trn2") -> Point:
        os.environ["OPENTRN_TARGET"] = chip
        compiled = kernel.compile(*inputs)
        if self.keep:
            compiled.save(self.keep / f"{group} {name}.neff".replace(" ", "_"))
        profile = compiled.profile()
        point = Point(group, name, chip_us, profile.total_ns / 1000)
        show(point, f"bound by {profile['bound_by']}")
        return point


def show(point: Point, more: str = "") -> None:
    times = f"chip {point.chip_us:8.1f} us, modelled {point.modelled_us:8.1f} us, {point.error:+6.1%}"
    print(f"{point.group + ' ' + point.name:<60} {times}  {more}", flush=True)


def imported(path: Path, old: str = "", new: str = "") -> Any:
    """The file as a module, with the one constant changed that its author changed between runs."""
    if old:
        text = path.read_text()
        path = path.with_stem(path.stem + re.sub(r"\W", "", new))
        path.write_text(text.replace(old, new))
    spec = importlib.util.spec_from_file_location(re.sub(r"\W", "_", path.stem), path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def traced_us(neff: Path) -> float:
    """The time of the vendor's NEFF in the trace beside it."""
    traces = sorted(neff.parent.glob(f"{neff.stem}*.ntff"))
    return float(opentrn.load(neff).profile(trace=traces[0])["trace"]["total_ns"]) / 1000


def attention(sources: Sources) -> Iterator[Point]:
    folder = sources.export("allenkchau/trainium-kernel-fusion", "kernels")
    runs = sources.export("allenkchau/trainium-kernel-fusion", "profiling/artifacts/*.n*ff", commit="71713d4")
    for (dtype, short, tokens), form in itertools.product(
        [(np.float32, "fp32", 512), (np.float32, "fp32", 1024), (ml_dtypes.bfloat16, "bf16", 1024)],
        ["baseline", "fused"],
    ):
        chip_us = traced_us(runs / f"profiling/artifacts/{form}_{short}_s{tokens}/{form}.neff")
        kernel = getattr(imported(folder / "kernels" / form / "attention.py"), f"{form}_attention")
        yield sources.point(f"attention {short} {tokens}", form, chip_us, kernel, *np.zeros((3, 128, tokens), dtype))


def course(sources: Sources) -> Iterator[Point]:
    folder = sources.export("chengli2003/asst4-trainium2", "part1", commit="b006a75") / "part1"
    for thousands in (1, 2):
        module = imported(folder / "kernels.py", "FREE_DIM = 1000", f"FREE_DIM = {thousands}000")
        chip_us = traced_us(folder / f"stream_256k_fd{thousands}k.neff")
        vectors = np.zeros((2, 256_000), np.float32)
        yield sources.point("addition", f"tiles of {thousands}000", chip_us, module.vector_add_stream, *vectors)
    matrix = np.zeros((1024, 1024), np.float32)
    yield sources.point("transpose", "1024", traced_us(folder / "transpose_1024.neff"), module.matrix_transpose, matrix)


def matmuls(sources: Sources) -> Iterator[Point]:
    for path in sorted(sources.export("awslabs/nki-autotune", "kernel_library/matmul").rglob("*mfu.py")):
        utilisation = float(re.findall(r"([\d.]+)mfu", path.name)[0]) / 100
        chip_us = 2 * 2048**3 / PEAK_FLOPS_PER_US / utilisation
        kernel = getattr(imported(path), f"matmul_{path.parent.name}_nkigym")
        yield sources.point("matmul", path.parent.name, chip_us, kernel, *np.zeros((2, 2048, 2048), ml_dtypes.bfloat16))


def mamba(sources: Sources) -> Iterator[Point]:
    """The tutorial names no chip, and was written before trn2."""
    source = "general/nki/examples/fused_mamba/mamba_nki_kernels.py"
    page = "general/nki/tutorials/fused_mamba.rst"
    folder = sources.export("aws-neuron/aws-neuron-sdk", source, page, commit=MAMBA_AS_MEASURED)
    module = imported(folder / source)
    # The first time on the page is PyTorch's.
    milliseconds = re.findall(r"\*\*([\d.]+) ms\*\*", (folder / page).read_text())[1:]
    for (version, tokens), time in zip([(1, 512), (2, 512), (2, 8192), (3, 8192)], milliseconds, strict=True):
        shapes = [(1, 4096, tokens)] * 2 + [(4096, 16)] + [(1, 16, tokens)] * 2
        inputs = [np.zeros(shape, np.float32) for shape in shapes]
        kernel = getattr(module, f"mamba_v{version}")
        yield sources.point(f"mamba {tokens}", f"v{version}", 1000 * float(time), kernel, *inputs, chip="trn1")


def ranking(points: list[Point], apart: float) -> str:
    """Of the pairs in one group that the chip puts further apart than this factor."""
    pairs = [
        (fast, slow)
        for fast, slow in itertools.permutations(points, 2)
        if fast.group == slow.group and slow.chip_us > apart * fast.chip_us
    ]
    right = sum(slow.modelled_us > TIE * fast.modelled_us for fast, slow in pairs)
    reversed_ = sum(fast.modelled_us > TIE * slow.modelled_us for fast, slow in pairs)
    return (
        f"of {len(pairs)} pairs more than {apart - 1:.0%} apart, {right} ({right / max(len(pairs), 1):.0%}) are "
        f"ranked rightly, {len(pairs) - right - reversed_} tie and {reversed_} are reversed"
    )


def errors(points: list[Point]) -> str:
    sizes = [abs(point.error) for point in points] or [0]
    return f"{len(points)} times, mean error {statistics.mean(sizes):.1%}, worst {max(sizes):.1%}"


def kernels(sources: Sources, _every: int) -> str:
    chosen = [each for each in (attention, course, matmuls, mamba) if re.search(sources.only, each.__name__)]
    points = [point for each in chosen for point in each(sources)]
    return f"{errors(points)}; {ranking(points, 1.2)}"


def kda_inputs(bench: Path, operator: str, case: str) -> list[np.ndarray]:
    """Of the shapes that NKIBench gives."""
    summary = json.loads((bench / "summary.json").read_text())
    reference = imported(bench / summary[operator]["cases"][case]["impls"][0]["task"])
    with mock.patch("numpy.random.normal", lambda loc=0, scale=1, size=None: np.zeros(size, np.float32)):
        return list(reference.transform_to_nki_inputs(reference.get_inputs()))


def kda(sources: Sources, _every: int) -> str:
    """These times are past the peak of a trn2 core: a kernel at any of its limits takes half the time that it could."""
    folder = sources.export("Jerry2423/kda-for-trainium", "workspaces", "baselines.json")
    bench = sources.export("zhang677/AccelOpt", "NKIBench") / "NKIBench"
    points = []
    lines = []
    for baseline in json.loads((folder / "baselines.json").read_text()).values():
        operator = baseline["op"]
        workspace = folder / "workspaces" / operator
        if not re.search(sources.only, operator):
            continue
        times: dict[Path, list[float]] = {}
        for row in csv.DictReader((workspace / "benchmark.csv").open()):
            path = workspace / row["candidate"]
            if row["passed"] == "true" and re.fullmatch(r"[\d.]+", row["latency_ms"]) and path.is_file():
                times.setdefault(path, []).append(1000 * float(row["latency_ms"]))
        inputs = kda_inputs(bench, operator, baseline["case_id"])
        own = []
        for path, each in times.items():
            try:
                own.append(sources.point(operator, path.stem, statistics.median(each), imported(path).kernel, *inputs))
            except Exception as error:
                print(f"{operator} {path.stem} fails: {error}".splitlines()[0])
                # It ranks with nothing, and so counts as a tie in each of its pairs.
                own.append(Point(operator, path.stem, statistics.median(each), float("nan")))
        lines.append(f"\n  {operator}: {ranking(own, 1.1)}")
        points += own
    doubled = [point._replace(chip_us=2 * point.chip_us) for point in points if point.modelled_us > 0]
    return f"{ranking(points, 1.1)}; against twice the published times, {errors(doubled)}{''.join(lines)}"


def library(sources: Sources, every: int) -> str:
    """The tests' `tpbSgCyclesSum`, taken as picoseconds. A plugin profiles in place of each test's run."""
    folder = sources.export("aws-neuron/nki-library")
    results = sources.scratch / "library.jsonl"
    results.touch()
    paths = [folder / "src", folder / "src/nkilib_src", folder]
    settings = {
        "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), *map(str, paths)]),
        "NKILIB_SIMULATION_RUN_ALL": "1",
        "LIBRARY_TIMES": json.dumps({"results": str(results), "every": every, "keep": str(sources.keep or "")}),
    }
    tests = [path for path in folder.rglob("test_*.py") if re.search(r'"[^"\n]*tpbSgCyclesSum', path.read_text())]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "nki_library_plugin", "-p", "nki_library_times"]
    command += ["--test-mode", "simulation", "--platform-target", "trn2", "--force-local-cleanup"]
    command += [str(path) for path in tests if re.search(sources.only, path.name)]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=False)
    points = [Point(**json.loads(line)) for line in results.read_text().splitlines()]
    for point in points:
        show(point)
    # The recorded times include the runtime's own start and end, which the model leaves out.
    fixed_us = statistics.median([point.chip_us - point.modelled_us for point in points] or [0])
    shifted = [point._replace(modelled_us=point.modelled_us + fixed_us) for point in points]
    return f"{errors(points)}; with their median difference of {fixed_us:.0f} us added, {errors(shifted)}"


def main() -> None:
    parts = {each.__name__: each for each in (kernels, kda, library)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--only", default="", help="a regular expression for the families or test files to take")
    parser.add_argument("--every", type=int, default=6, help="take one in so many of nki-library's cases")
    parser.add_argument("--keep", type=Path, help="a folder for the NEFFs")
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        sources = Sources(options.clones, Path(scratch), options.only, options.keep and options.keep.resolve())
        lines = [f"{name}: {parts[name](sources, options.every)}" for name in options.parts or parts]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

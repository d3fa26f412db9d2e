"""What a release wrote opens whole. Each folder here is a release's, made by `write_files.py`."""

import fcntl
import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gpsimd
import numpy as np
import pytest
from harness import COMMAND, opentrn
from releases import RELEASES, checkout
from safetensors.numpy import load_file


@pytest.fixture(params=RELEASES, autouse=True)
def release(request, tmp_path, monkeypatch):
    """The test runs in a copy of its files."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "release"))
    return request.param


def result_of(program, inputs="input0.npy"):
    opentrn("run", program, "--inputs", inputs, "--outputs", "now.safetensors")
    [result] = load_file("now.safetensors").values()
    return result


@pytest.mark.parametrize("program", ["trn1.neff", "trn2.neff", "trn3.neff", "graph.hlo"])
def test_a_graph_gives_what_it_gave(program):
    np.testing.assert_allclose(result_of(program), load_file("outputs.safetensors")["output0"], rtol=1e-6)
    opentrn("check", program, "--inputs", "input0.npy")


@pytest.mark.parametrize("program", ["kernel.neff", "assembly", "kernel.hlo"])
def test_a_kernel_gives_what_it_gave(program):
    np.testing.assert_array_equal(result_of(program), np.load("input0.npy") * 3 + 1)


@pytest.mark.parametrize("name", ["outputs.safetensors", "outputs.npz", "folder", "folder/output0.npy"])
def test_outputs_serve_as_inputs(name):
    zipfile.ZipFile("outputs.npz").extractall("folder")
    Path("copy.hlo").write_text(
        "HloModule copy\nENTRY main {\n"
        '  x = f32[4,4] parameter(0), frontend_attributes={neff_input_names="output0"}\n'
        '  ROOT y = f32[4,4] negate(x), frontend_attributes={neff_output_names="y"}\n}\n'
    )
    np.testing.assert_array_equal(result_of("copy.hlo", name), -np.load("outputs.npz")["output0"])


def test_a_trace_has_the_times_that_it_was_written_with():
    measured = json.loads(opentrn("profile", "trn2.neff", "--trace", "trn2.ntff", "--json").stdout)["trace"]
    written = json.loads(Path("profile.json").read_text())
    assert measured["compute_span_ns"] == written["compute_span_ns"]


def fields(value, path=""):
    """The path of each field that is not null, and the version of the format."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if not isinstance(value, dict):
        versions_the_format = path.endswith("_version") and path != ".tool_version"
        return set() if value is None else {f"{path}={value}" if versions_the_format else path}
    return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}


@pytest.mark.parametrize(
    "arguments",
    [
        "verify trn2.neff --hlo graph.hlo --json",
        "check trn2.neff --json",
        "inspect trn2.neff --json",
        "profile trn2.neff --json",
        "ls --json",
        "run trn2.neff --inputs input0.npy --report now.json",
    ],
    ids=lambda arguments: arguments.split()[0],
)
def test_json_keeps_its_version_and_every_field(arguments):
    command = arguments.split()[0]
    printed = opentrn(*arguments.split()).stdout
    now, then = (Path("now.json").read_text(), "report") if command == "run" else (printed, command)
    assert fields(json.loads(Path(f"{then}.json").read_text())) - fields(json.loads(now)) == set()


def test_a_finding_keeps_every_field():
    then = json.loads(Path("findings.json").read_text())
    now = json.loads(opentrn("check", "race.tasm", "--json", status=1).stdout)
    assert then["findings"] and fields(then) - fields(now) == set()


def test_a_perfetto_trace_keeps_every_field():
    opentrn("profile", "kernel.neff", "--perfetto", "now.json")
    then, now = (fields(json.loads(Path(name).read_text())) for name in ("perfetto.json", "now.json"))
    assert then - now == set()


def test_top_reads_the_record_of_a_living_process(monkeypatch):
    saved = json.loads(Path("record.json").read_text())
    monkeypatch.setenv("OPENTRN_STATE_DIR", ".")
    with open("1-1.process", "wb", buffering=0) as record:
        fcntl.lockf(record, fcntl.LOCK_EX)
        record.write(saved["header"].encode().ljust(4096) + np.array(saved["counters"], np.uint64).tobytes())
        now = json.loads(opentrn("top", "--json", "--interval", 0.1).stdout)
    then = json.loads(Path("top.json").read_text())
    assert fields(then) - fields(now) == set()
    [[core_then], [core_now]] = (sample["processes"][0]["cores"] for sample in (then, now))
    assert core_then.items() <= core_now.items()


@gpsimd.needs_compiler
def test_a_library_of_operators_runs(release):
    """It is built here, from the release's sources and with its flags."""
    checkout(release, Path(), "crates/xtensa", "examples/operators")
    toolchain = Path("crates/xtensa/src/toolchain.rs").read_text()
    flags = re.findall(r'"(.+?)"', re.search(r"const FLAGS.*?= \[(.*?)\];", toolchain, re.DOTALL)[1])
    guest = Path("crates/xtensa/guest")
    flags += [f"--specs={gpsimd.SPECS}", "-I", guest, "-T", guest / "operator.ld", "-Wl,--defsym=opentrn_cores=8"]
    sources = [guest / "runtime.c", guest / "arithmetic.c", "examples/operators/histogram.c"]
    subprocess.run([gpsimd.COMPILER, *flags, *sources, "-o", "histogram.elf"], check=True)
    values = np.random.default_rng(0).random((8, 1000), np.float32)
    np.save("input0.npy", values)
    expected = [np.histogram(row * row, [0, 0.25, 0.5, 0.75, 1])[0] for row in values]
    np.testing.assert_array_equal(result_of("examples/operators/histogram.hlo"), expected)


def test_jax_loads_the_executable_and_shares_the_cache(monkeypatch):
    monkeypatch.setenv("OPENTRN_CACHE", "cache")
    monkeypatch.setenv("JAX_PLATFORMS", "neuron")
    [cached] = Path("cache").glob("*/*.neff")
    before = cached.read_bytes()
    script = """
import jax, numpy as np
x, devices = np.load("input0.npy"), jax.devices("neuron")[:1]
loaded = devices[0].client.deserialize_executable(open("executable.bin", "rb").read(), devices, None)
np.save("now.npy", loaded.execute([jax.device_put(x, devices[0])])[0])
"""
    subprocess.run([*COMMAND, "exec", "--", sys.executable, "-c", script], check=True)
    expected = 2 * np.load("input0.npy") + 1
    np.testing.assert_array_equal(np.load("now.npy"), expected)
    assert cached.read_bytes() == before
    np.testing.assert_array_equal(result_of(cached), expected)

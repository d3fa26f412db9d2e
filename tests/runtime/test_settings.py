"""Each setting means the same through every interface."""

import os
import subprocess
import sys
from ctypes import byref, c_void_p
from pathlib import Path

import harness
import numpy as np
import opentrn
import pytest
from harness import ROOT
from libnrt import nrt, session

PRODUCT = """HloModule m
ENTRY e {
  x = f32[1,1] parameter(0)
  ROOT d = f32[1,1] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
X = np.float32([[1 + 2**-10]])
UNDER_JAX = f"import jax, numpy as np; x = np.float32({X.tolist()}); print(float(jax.jit(jax.numpy.dot)(x, x)[0, 0]))"


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "g.hlo").write_text(PRODUCT)


def child(*command, **variables):
    done = subprocess.run([*command], capture_output=True, text=True, env={**os.environ, **variables}, timeout=120)
    if done.returncode:
        raise opentrn.Error(done.stderr)
    return done.stdout


def square(model):
    return float(model.run([X])["output0"][0, 0])


def by_command(*command):
    child(*command, "compile", "g.hlo", "--output", "g.neff")
    return square(opentrn.load("g.neff"))


INTERFACES = {
    "opentrn": lambda: by_command(*harness.COMMAND),
    "neuronx-cc": lambda: by_command("neuronx-cc"),
    "compile": lambda: square(opentrn.compile(PRODUCT)),
    "load": lambda: square(opentrn.load("g.hlo")),
    "jax": lambda: float(child(sys.executable, "-c", UNDER_JAX, JAX_PLATFORMS="neuron")),
}


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_compiler_flag_is_honoured_or_refused(monkeypatch, interface):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--tensorizer-options='--a --auto-cast=none' -O1 --auto-cast matmult")
    assert INTERFACES[interface]() == 1
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast=all --auto-cast-type=tf32")
    with pytest.raises(opentrn.Error, match="--auto-cast-type tf32 in NEURON_CC_FLAGS is not supported"):
        INTERFACES[interface]()


@pytest.mark.parametrize(
    ("flags", "error", "words"),
    [
        ("--auto-cats=all", opentrn.InputError, "--auto-cats in NEURON_CC_FLAGS"),
        ("--auto-cast=some", opentrn.InputError, "none, matmult, all"),
        ("--model-type 'transformer", opentrn.InputError, "quote"),
        ("auto-cast=all", opentrn.InputError, "no flag"),
        ("--implicit-integer-downcast=dot,sum", opentrn.InputError, '"sum"'),
        ("--disable-mixed-precision-accumulation", opentrn.UnsupportedError, "would change"),
        ("--activation-funcs-on-gpsimd Exp Silu --target trn3", opentrn.UnsupportedError, "on trn3"),
    ],
)
def test_flags_that_stop_a_compile_leave_a_run_alone(monkeypatch, flags, error, words):
    model = opentrn.compile(PRODUCT)
    monkeypatch.setenv("NEURON_CC_FLAGS", flags)
    with pytest.raises(error, match=words):
        opentrn.compile(PRODUCT)
    assert square(model) == (X * X)[0, 0]


def test_the_order_in_which_the_chip_is_chosen(monkeypatch):
    assert opentrn.compile(PRODUCT).chip == "trn2"
    for variable, value, chip in [
        ("OPENTRN_INSTANCE", "inf2.xlarge", "trn1"),
        ("NEURON_CC_FLAGS", "--target=trn1 --target trn3", "trn3"),
        ("NEURON_PLATFORM_TARGET_OVERRIDE", "gen2", "trn1"),
        ("OPENTRN_TARGET", "TRN3", "trn3"),
    ]:
        monkeypatch.setenv(variable, value)
        assert opentrn.compile(PRODUCT).chip == opentrn._native.target() == chip
    assert opentrn.compile(PRODUCT, target="trn2").chip == "trn2"


SUM = "add { a = @[] parameter(0)\n b = @[] parameter(1)\n ROOT c = @[] add(a, b) }"
SCATTER = (
    "i = s32[2,1] constant({{0},{0}})\n ROOT r = @[2,2] scatter(x, i, x), update_window_dims={1}, "
    "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add"
)
DOWNCASTS = {
    "dot": ("035", "s16", "ROOT r = @[2,2] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"),
    "scatter": ("060", "f32", SCATTER),
    "all_reduce": ("061", "f32", "ROOT r = @[2,2] all-reduce(x), replica_groups={{0,1}}, to_apply=add"),
    "pow": ("062", "s32", "ROOT r = @[2,2] power(x, x)"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DOWNCASTS)
def test_a_downcast_that_is_not_permitted_is_the_vendors_error(monkeypatch, name):
    code, native, root = DOWNCASTS[name]

    def compile(element, permitted):
        monkeypatch.setenv("NEURON_CC_FLAGS", f"--implicit-integer-downcast={permitted}")
        text = f"HloModule m\n{SUM}\nENTRY e {{\n x = @[2,2] parameter(0)\n {root}\n}}"
        return opentrn.compile(text.replace("@", element))

    element = "s64" if name == "pow" else "s32"
    for permitted in ["none", ",".join(DOWNCASTS.keys() - {name})]:
        with pytest.raises(opentrn.InputError, match=f"NCC_EVRF{code}"):
            compile(element, permitted)
    assert compile(element, name).neff == compile(element, "all").neff
    assert compile(native, "none").neff == compile(native, "default").neff


def test_a_model_runs_under_the_environment(monkeypatch):
    model = opentrn.compile(PRODUCT)
    monkeypatch.setenv("OPENTRN_THREADS", "3")
    assert [model.run([X], threads=n).report["threads"]["requested"] for n in (None, 1)] == [3, 1]
    monkeypatch.setenv("OPENTRN_SIMD", "avx2" if os.uname().machine == "aarch64" else "neon")
    assert model.run([X]).report["fallbacks"][0]["what"] == "simd"
    monkeypatch.setenv("OPENTRN_STRICT", "yes")
    with pytest.raises(opentrn.UnsupportedError, match="strict"):
        model.run([X])
    assert "strict" in harness.opentrn("run", "g.hlo", "--random-inputs", status=3).stderr


def test_the_sanitizer_can_be_turned_on_after_the_first_run(monkeypatch):
    model = opentrn.load(ROOT / "tests/sanitizer/programs/race_with_dma.tasm")
    inputs = [np.zeros(spec.shape, spec.dtype) for spec in model.inputs]
    model.run(inputs)
    monkeypatch.setenv("OPENTRN_CHECK", "1")
    with pytest.raises(opentrn.ProgramError, match=r"error\[race\]"):
        model.run(inputs)


def test_jax_takes_the_algorithm_of_collectives():
    source = """
import jax, numpy as np, opentrn
with opentrn.reports() as reports:
    jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones((4, 8), "f4"))
print(*{call["algorithm"] for report in reports if report["collectives"] for call in report["collectives"]["executed"]})
"""
    for algorithm in ["ring", "rdh"]:
        variables = {"JAX_PLATFORMS": "neuron", "OPENTRN_COLLECTIVE_ALGORITHM": algorithm}
        assert child(sys.executable, "-c", source, **variables).split() == [algorithm]


@pytest.mark.parametrize("variable", ["OPENTRN_THREADS", "OPENTRN_CHECK", "OPENTRN_COLLECTIVE_TIMEOUT"])
def test_a_bad_value_is_named(monkeypatch, variable):
    model = opentrn.compile(PRODUCT)
    monkeypatch.setenv(variable, "plenty")
    with pytest.raises(opentrn.InputError, match=variable):
        model.run([X])
    assert variable in harness.opentrn("run", "g.hlo", "--random-inputs", status=2).stderr


@pytest.mark.parametrize(("flags", "loads"), [([], False), (["--lnc=2"], False), (["--lnc=1"], True)])
def test_a_neff_for_two_cores_is_refused_where_logical_cores_have_one(monkeypatch, flags, loads):
    child("neuronx-cc", "compile", "g.hlo", *flags)
    model = opentrn.load("file.neff")
    assert square(model) == (X * X)[0, 0]
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    neff = Path("file.neff").read_bytes()
    with session():
        assert nrt.load(neff, len(neff), 0, -1, byref(c_void_p())) == ("SUCCESS" if loads else "INVALID")
    errors = harness.opentrn("run", "file.neff", "--random-inputs", status=0 if loads else 2).stderr
    assert loads or "--lnc=2" in errors


def test_a_nan_fails_a_run_if_asked(monkeypatch):
    model = opentrn.compile(PRODUCT)
    monkeypatch.setenv("NEURON_FAIL_ON_NAN", "1")
    assert square(model) > 1
    with pytest.raises(opentrn.ProgramError, match="element 0 of output .* is NaN"):
        model.run([X * np.nan])


def test_memory_cannot_start_as_a_number(monkeypatch):
    model = opentrn.compile(PRODUCT)
    monkeypatch.setenv("NEURON_RT_HBM_INIT_VAL", "bf16_nan")
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0,2,4-5")
    assert square(model) > 1 and opentrn._native.settings().cores == 4
    monkeypatch.setenv("NEURON_RT_HBM_INIT_VAL", "0")
    with pytest.raises(opentrn.UnsupportedError, match="NEURON_RT_HBM_INIT_VAL"):
        square(model)

"""Warnings about graphs that the vendor's compiler is known to reject or to compute otherwise."""

import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import opentrn
import pytest
from harness import CORPUS
from harness import opentrn as command
from jax import lax
from opentrn import _native

X, N = np.ones((4, 4), "f4"), np.ones((4, 4), "i4")
IMAGE = X.reshape(1, 1, 4, 4)
ROWS = {"offset_dims": (1,), "collapsed_slice_dims": (0,), "start_index_map": (0,)}
INTEGER_DOT = """HloModule m
ENTRY e {
  x = s32[4] parameter(0)
  ROOT y = s32[] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0},
    metadata={source_file="m.py" source_line=7}
}"""


def broken(hlo, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opentrn.compile(hlo, **options)
    return [each for each in caught if each.category is opentrn.PortabilityWarning]


def text_of(function, argument):
    with jax.enable_x64(argument.itemsize == 8):
        return jax.jit(function).lower(argument).as_text(dialect="hlo", debug_info=True)


def pool(x, **options):
    return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "VALID", **options)


def convolve(x, strides, **options):
    return lax.conv_general_dilated(x, x[..., :2, :2], strides, [(0, 0)] * 2, **options)


def rows(count):
    return lax.iota("i4", count).reshape(count, 1)


def scatter(x, count):
    return lax.scatter(x, rows(count), jnp.ones((count, 4)), lax.ScatterDimensionNumbers(*ROWS.values()))


def collective(operation):
    return f"""HloModule m, replica_count=2
add {{ a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }}
ENTRY e {{ x = s32[4] parameter(0)  ROOT y = {operation}, replica_groups={{{{0,1}}}}, to_apply=add }}"""


FROM_JAX = {
    "e4m3fn": (lambda x: x.astype(jnp.float8_e4m3fn), X),
    "e3m4": (lambda x: x.astype(jnp.float8_e3m4), X),
    "e8m0": (lambda x: x.astype(jnp.float8_e8m0fnu), X),
    "fnuz": (lambda x: x.astype(jnp.float8_e5m2fnuz), X),
    "float4": (lambda x: x.astype(jnp.float4_e2m1fn), X),
    "int4": (lambda n: n.astype(jnp.int4), N),
    "complex": (lambda x: jnp.abs(jnp.fft.rfft(x)), X),
    "f64": (lambda x: x * x, X.astype("f8")),
    "wide-constant": (lambda n: n + 5_000_000_000, N.astype("u8")),
    "wide-shift": (lambda n: n >> 32, N.astype("u8")),
    "integer-dot": (lambda n: n @ n, N),
    "integer-scatter": (lambda n: n.at[n[0]].add(1), N),
    "integer-top-k": (lambda n: lax.top_k(n, 2), N),
    "narrow-shift": (lambda n: n >> 1, N.astype("i2")),
    "run-time-while": (lambda x: lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x * 2, x), X),
    "run-time-conditional": (lambda x: lax.cond(x[0, 0] > 0, jnp.exp, jnp.tanh, x), X),
    "sort": (lambda x: jnp.sort(x), X),
    "variadic-reduce": (lambda x: jnp.argmax(x), X),
    "reduce-precision": (lambda x: lax.reduce_precision(x, 5, 10), X),
    "two-dilations": (lambda x: convolve(x, (1, 1), lhs_dilation=(2, 2), rhs_dilation=(2, 2)), IMAGE),
    "strided-dilation": (lambda x: convolve(x, (2, 2), lhs_dilation=(2, 2)), IMAGE),
    "window-base-dilation": (lambda x: pool(x, base_dilation=(2, 1)), X),
    "window-dilation": (lambda x: pool(x, window_dilation=(2, 1)), X),
    "variadic-window": (lambda x: lax.reduce_window((x, x), (0.0, 0.0), lambda a, b: b, (2, 2), (1, 1), "VALID"), X),
    "gather-past-end": (lambda x: lax.gather(x, rows(5), lax.GatherDimensionNumbers(**ROWS), (1, 4)), X),
    "scatter-past-end": (lambda x: scatter(x, 5), X),
}
FROM_TEXT = {
    "factorisation": "ENTRY e { x = f32[2,2] parameter(0) "
    'y = (f32[2,2], f32[2]) custom-call(x), custom_call_target="Qr" }',
    "wide-power": "ENTRY e { x = s64[4] parameter(0)  ROOT y = s64[4] power(x, x) }",
    "rng-algorithm": "ENTRY e { x = u64[2] parameter(0) "
    "y = (u64[2], u32[4]) rng-bit-generator(x), algorithm=rng_philox }",
    "triangular-solve": "ENTRY e { x = f32[2,2] parameter(0)  y = f32[2,2] triangular-solve(x, x), left_side=true }",
    "integer-all-reduce": collective("s32[4] all-reduce(x)"),
    "integer-reduce-scatter": collective("s32[2] reduce-scatter(x), dimensions={0}"),
    "hbm": "ENTRY e { "
    + " ".join(f"x{n} = f32[1073741824] parameter({n})" for n in range(7))
    + " y = f32[] constant(1) }",
}


@pytest.mark.parametrize("rule", FROM_JAX)
def test_a_rule_is_found_at_the_users_line(rule):
    (warning,) = broken(text_of(*FROM_JAX[rule]))
    assert (warning.message.rule, warning.filename) == (rule, __file__)
    assert warning.lineno > 1 and (warning.message.code or rule) in str(warning.message)


@pytest.mark.parametrize("rule", FROM_TEXT)
def test_a_rule_is_found_in_text(rule):
    assert [warning.message.rule for warning in broken(FROM_TEXT[rule])] == [rule]


@pytest.mark.parametrize(
    "function, argument, target",
    [
        (*FROM_JAX["e4m3fn"], "trn3"),
        (*FROM_JAX["sort"], "trn1"),
        (lambda n: n @ n, N.astype("i1"), "trn2"),
        (lambda n: n.at[n[0]].set(1).max(), N.astype("i8"), "trn2"),
        (lambda x: lax.scan(lambda h, _: (jnp.tanh(h @ x), h), x, length=500), X, "trn2"),
        (lambda x: lax.fori_loop(0, 100, lambda _, x: lax.fori_loop(0, 100, lambda _, x: x @ x, x), x), X, "trn2"),
        (lambda x: lax.cond(jnp.array(True), jnp.exp, jnp.tanh, x), X, "trn2"),
        (lambda x: scatter(x, 4), X, "trn2"),
        (lambda n: jax.random.normal(jax.random.split(jax.random.key(n[0, 0]))[1], (8, 3, 2)), N, "trn2"),
        (lambda n: jax.random.normal(jax.random.split(jax.random.key(n[0, 0], impl="rbg"))[1], (8,)), N, "trn2"),
    ],
)
def test_their_portable_neighbours_pass(function, argument, target):
    assert not broken(text_of(function, argument), target=target)


def test_the_high_word_of_a_count_past_32_bits_is_not_portable():
    (warning,) = broken(text_of(lambda n: n + (lax.iota("u8", 4) * (1 << 31) >> 32), N.astype("u8")))
    assert warning.message.rule == "wide-shift"


@pytest.mark.parametrize("limits", [lambda n: (0, n), lambda n: (n, 100)])
def test_a_loop_with_a_run_time_limit_is_not_counted(limits):
    (warning,) = broken(text_of(lambda n: lax.fori_loop(*limits(n[0, 0]), lambda _, n: n + 1, n), N))
    assert warning.message.rule == "run-time-while"


def test_what_the_vendor_compiled_is_not_called_rejected():
    graphs = [path for path in sorted(CORPUS.glob("*.hlo")) if path.stat().st_size < 20_000]
    for path in graphs or pytest.skip(f"there is no corpus in {CORPUS}"):
        _, notes = _native.compile(path.read_bytes(), _native.Flags("trn1", None))
        assert not [rule for rule, *_ in notes if rule], path


def test_the_commands_warn_and_under_strict_refuse(tmp_path, monkeypatch):
    graph, neff = tmp_path / "g.hlo", tmp_path / "g.neff"
    graph.write_text(INTEGER_DOT)
    ours = [("compile", graph, "--output", neff), ("run", graph, "--random-inputs")]
    vendors = ("neuronx-cc", "compile", graph, "--output", neff)
    for arguments in ours:
        assert "NCC_EVRF035" in command(*arguments, "--strict", status=3).stderr and not neff.exists()
    for strict, status in [("1", 3), ("0", 0)]:
        monkeypatch.setenv("OPENTRN_STRICT", strict)
        for arguments in [*ours, vendors]:
            said = command(*arguments, status=status).stderr
            assert "[NCC_EVRF035]" in said and "line 4 of the HLO text" in said and "from m.py:7" in said


def test_python_warns_and_under_strict_refuses(monkeypatch):
    with pytest.warns(opentrn.PortabilityWarning, match="NCC_EVRF035"):
        opentrn.load(INTEGER_DOT.encode())
    with pytest.raises(opentrn.UnsupportedError, match="m.py:7.*NCC_EVRF035"):
        opentrn.compile(INTEGER_DOT, strict=True)
    monkeypatch.setenv("OPENTRN_STRICT", "1")
    for make in (opentrn.compile, opentrn.load):
        with pytest.raises(opentrn.UnsupportedError, match="NCC_EVRF035"):
            make(INTEGER_DOT.encode())


def test_jax_is_warned_from_the_cache_too(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(
        "import jax, logging, numpy\n"
        "logging.basicConfig(); logging.getLogger('opentrn').setLevel('INFO')\n"
        "jax.jit(lambda n: n @ n)(numpy.ones(4, 'i4'))\n"
    )

    def run(**settings):
        settings |= {"JAX_PLATFORMS": "neuron", "OPENTRN_CACHE": str(tmp_path / "cache")}
        return subprocess.run([sys.executable, script], capture_output=True, text=True, env=os.environ | settings)

    for how in ("compiled", "loaded"):
        done = run()
        assert f"{how} jit__lambda" in done.stderr and "model.py:3: PortabilityWarning" in done.stderr
    done = run(OPENTRN_STRICT="1")
    assert done.returncode != 0 and "NCC_EVRF035" in done.stderr

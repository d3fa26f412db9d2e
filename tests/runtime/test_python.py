"""The Python interface."""

import ctypes
import os
import pickle
import re
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import copying_program
from libnrt import ADD, ENDLESS

X = np.arange(16, dtype=np.float32)
NEGATE = "HloModule m\nENTRY e {\n x = f32[16] parameter(0)\n ROOT y = f32[16] negate(x)\n}"


@pytest.fixture(scope="module")
def add():
    return opentrn.load(ADD.encode())


def test_inputs_by_name_by_position_and_in_any_layout(add):
    assert [str(spec) for spec in add.outputs] == ["sum: float32[16]"] and (add.chip, add.cores) == ("trn2", 1)
    frozen = X.copy()
    frozen.flags.writeable = False
    for a in [X, frozen, X.astype(">f4"), np.repeat(X, 2)[::2], X[::-1].copy()[::-1], jnp.asarray(X)]:
        assert np.array_equal(add.run({"b": X * 2, "a": a})["sum"], X * 3)
    outputs = add.run([X, X], threads=1)
    assert outputs.report["threads"]["requested"] == 1 and np.array_equal(
        pickle.loads(pickle.dumps(outputs))["sum"], X * 2
    )


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float16", "int8", "uint32"])
@pytest.mark.parametrize("shape", [(0, 3), (5, 129)])
def test_dlpack(tmp_path, name, shape):
    values = np.random.default_rng(0).uniform(0, 9, shape).astype(getattr(ml_dtypes, name, name))
    result = opentrn.load(copying_program(tmp_path, values.dtype, shape)).run([jnp.asarray(values)])["y"]
    assert (result.dtype, result.shape, result.tobytes()) == (values.dtype, shape, values.tobytes())


def test_arrays_are_used_where_they_lie(tmp_path):
    x = np.arange(1 << 20, dtype=np.float32)
    model, y, foreign = opentrn.load(copying_program(tmp_path, x.dtype, x.shape)), np.zeros_like(x), jnp.asarray(x)
    tracemalloc.start()
    results = [model.run([given], out={"y": y})["y"] for given in (x, foreign)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert results[0] is y and np.array_equal(x, y) and peak < x.nbytes // 8


def test_an_aliased_input_changes_only_on_request():
    model, state = opentrn.load(ADD.replace("sum float32[16]", "sum float32[16] alias=a").encode()), X.copy()
    assert model.outputs[0].alias == "a"
    assert np.array_equal(model.run([state, X])["sum"], X * 2) and np.array_equal(state, X)
    model.run([state, state], out={"sum": state})
    assert np.array_equal(state, X * 2)


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ({"a": X}, {}, "b: float32[16] is missing"),
        ({"a": X, "b": X, "c": X}, {}, "'c' is not an input"),
        ([X], {}, "2 inputs, not 1"),
        (X, {}, "not ndarray"),
        ([X, X.astype(np.float64)], {}, ".astype('float32')"),
        ([X, X.reshape(4, 4)], {}, "must be float32[16]"),
        ([X, X], {"out": {"sum": np.repeat(X, 2)[::2]}}, "C order"),
        ([X, X], {"threads": 0}, "threads"),
    ],
)
def test_wrong_arguments(add, inputs, options, words):
    with pytest.raises(opentrn.InputError, match=re.escape(words)):
        add.run(inputs, **options)


def test_each_exception_says_whose_fault_it_is(tmp_path):
    with pytest.raises(opentrn.ProgramError, match="deadlock"):
        opentrn.load(ADD.replace("s8>=16", "s8>=17").encode()).run([X, X])
    with pytest.raises(opentrn.UnsupportedError, match="0xff"):
        opentrn.load((ADD + "raw ff" + "00" * 63).encode())
    (tmp_path / "bad.hlo").write_text("HloModule m\nENTRY {")
    for call, name in [(opentrn.load, "missing.neff"), (opentrn.compile, "missing.hlo"), (opentrn.compile, "bad.hlo")]:
        with pytest.raises(opentrn.InputError, match=name):
            call(tmp_path / name)
    with pytest.raises(opentrn.InputError, match="one of trn1, .*trn3"):
        opentrn.compile(NEGATE, target="tpu")


def test_compiling_what_jax_lowers():
    def layer(x, w):
        return jnp.tanh(x @ w), x.sum(axis=1)

    random = np.random.default_rng(1)
    x, w = (random.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in [(5, 129), (129, 127)])
    graph = jax.jit(layer).lower(x, w).compiler_ir("hlo")
    exact, cast = (opentrn.compile(graph, target="trn1", auto_cast=mode) for mode in ("none", "matmult"))
    for ours, theirs in zip(exact.run([x, w]).values(), layer(x, w), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert exact.chip == "trn1" and 1e-4 < np.abs(cast.run([x, w])["output0"] - layer(x, w)[0]).max() < 1e-2


def test_every_form_of_hlo_gives_one_neff(tmp_path):
    source, saved = tmp_path / "negate.hlo", tmp_path / "negate.neff"
    source.write_text(NEGATE)
    models = [opentrn.compile(form) for form in (NEGATE, NEGATE.encode(), str(source), source)]
    assert len({model.neff for model in models}) == 1
    models[-1].save(saved)
    assert np.array_equal(opentrn.load(saved).run([X])["output0"], -X)
    with pytest.raises(opentrn.InputError):
        models[-1].save(source)
    assert source.read_text() == NEGATE


def test_threads_share_a_model(add):
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda n: add.run([X, X * n])["sum"], range(200)))
    assert np.array_equal(sums, np.outer(range(1, 201), X))


def test_a_run_lets_other_threads_go_on_and_can_be_interrupted():
    model = opentrn.load(ENDLESS.encode())
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    # The timer needs the GIL to send its signal.
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        model.run([X, X])
    signal.signal(signal.SIGUSR1, previous)
    assert raised.value.__context__ is None


def test_the_hosts_rounding_mode_is_neither_used_nor_changed(add):
    libm, upward = ctypes.CDLL("libm.so.6"), {"x86_64": 0x800, "aarch64": 0x400000}[os.uname().machine]
    ones, tiny = np.ones(16, np.float32), np.full(16, 2**-30, np.float32)
    libm.fesetround(upward)
    try:
        ours, numpys = add.run([ones, tiny])["sum"], ones + tiny
    finally:
        libm.fesetround(0)
    assert (ours == 1).all() and (numpys > 1).all()

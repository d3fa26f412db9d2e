"""Ctrl-C, our own bugs and a lack of memory, through each interface."""

import os
import resource
import signal
import subprocess
import sys
import time

import opentrn
import pytest
from harness import COMMAND
from libnrt import ENDLESS
from opentrn import nki

PRELUDE = f"""
import signal, sys, threading, numpy as np, opentrn
signal.signal(signal.SIGINT, signal.default_int_handler)
ENDLESS = {ENDLESS!r}.encode()
"""
LOOP = """
import jax
f = jax.{}(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x + 1, x))
zeros, ones = np.zeros({}, "f4"), np.ones({}, "f4")
f(zeros), f(zeros)
work = lambda: f(ones)
after = lambda: np.testing.assert_array_equal(f(zeros), zeros)
"""
MODEL = "model, x = opentrn.load(ENDLESS), [np.ones(16, 'f4')] * 2\n"
# Millions of tiles, in layers that differ and so share no code: it compiles for much longer than a test waits.
LONG_COMPILE = """
import jax
def chain(x):
    for n in range(300):
        x = jax.numpy.tanh(x @ x + n)
    return x
lowered = jax.jit(chain).lower(jax.ShapeDtypeStruct((4096, 4096), "f4"))
hlo = lowered.as_text(dialect="hlo")
"""
WORK = {
    "run": MODEL + "work = lambda: model.run(x, max_steps=2**60)",
    "ranks": MODEL + "work = lambda: opentrn.on_ranks(2, lambda _: model.run(x, max_steps=2**60))\n"
    "after = lambda: [thread.join() for thread in threading.enumerate() if thread.daemon]",
    "jit": LOOP.format("jit", (), ()),
    "pmap": LOOP.format("pmap", 3, 3),
    "jit's first call": LOOP.format("jit", (), ()) + "ones = np.int32(1) / np.ones((), 'f2')",
    "compile": LONG_COMPILE + "work = lambda: opentrn.compile(hlo)",
    "jax's compile": LONG_COMPILE + "work = lowered.compile",
}
ENDING = """
print(flush=True)
try:
    work()
except BaseException as error:
    print(repr(error))
globals().get("after", int)()
"""


def interrupted(source, number=signal.SIGINT):
    environment = os.environ | {"JAX_PLATFORMS": "neuron", "OPENTRN_CACHE": "off"}
    command = [sys.executable, "-c", PRELUDE + source + ENDING]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
        try:
            child.stdout.readline()
            time.sleep(1.5)
            child.send_signal(number)
            printed = child.communicate(timeout=20)[0]
        finally:
            child.kill()
    assert child.returncode == 0
    return printed.strip()


@pytest.mark.parametrize("work", WORK)
def test_ctrl_c(work):
    assert interrupted(WORK[work]) == "KeyboardInterrupt()"


def test_jax_raises_whatever_a_signals_handler_does():
    handler = "def late(*_): raise TimeoutError('late')\nsignal.signal(signal.SIGALRM, late)\n"
    assert interrupted(handler + WORK["pmap"], signal.SIGALRM) == "TimeoutError('late')"


def test_a_bug_under_jax_is_called_one():
    source = "import jax; from opentrn import _stablehlo; _stablehlo.to_hlo = None; jax.jit(abs)(1.0)"
    environment = os.environ | {"JAX_PLATFORMS": "neuron"}
    errors = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, env=environment).stderr
    assert "INTERNAL: a bug in opentrn" in errors and "not supported" not in errors


def test_a_bug_is_no_exception_that_harnesses_skip():
    with pytest.raises(opentrn.InternalError, match="a bug in opentrn") as raised:
        nki.jit(lambda: opentrn._native.nki.emit("copy"))()  # With no operands, as no instruction of ours is.
    assert not isinstance(raised.value, NotImplementedError | opentrn.ProgramError | opentrn.InputError)


# Its text is short, and its compiled form takes gigabytes.
PRODUCTS = "".join(
    f" x{n + 1} = f32[8192,8192] dot(x{n}, x{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}\n"
    for n in range(200)
)
HUGE = f"HloModule m\nENTRY e {{\n x0 = f32[8192,8192] parameter(0)\n{PRODUCTS}}}"


def test_the_command_says_that_it_is_out_of_memory(tmp_path):
    (tmp_path / "huge.hlo").write_text(HUGE)
    done = subprocess.run(
        [*COMMAND, "compile", tmp_path / "huge.hlo", "-o", tmp_path / "huge.neff"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (50 << 20, 50 << 20)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "out of memory" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["huge.hlo"]


def test_python_outlives_a_compile_that_is_out_of_memory():
    source = """
import re, resource, sys, opentrn
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (50 << 20), resource.RLIM_INFINITY))
try:
    opentrn.compile(sys.argv[1])
except MemoryError as error:
    print(error)
"""
    assert "out of memory" in subprocess.check_output([sys.executable, "-c", source, HUGE], text=True)

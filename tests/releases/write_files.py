"""Saves files in opentrn's formats: `opentrn exec -- python write_files.py COMMAND FOLDER`, with a release.

`COMMAND` is that release's `opentrn`. The folder is then committed, and never changed. It gets no library of custom
operators, since that would hold the C library's code: the tests build one from the release's sources.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "neuron,cpu"
os.environ["OPENTRN_TARGET"] = "trn2"

import jax
import jax.numpy as jnp
import nki
import nki.language as nl
import numpy as np

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)
RACE = """opentrn-asm 1
target trn2
engine dve
  memset dst=sbuf(0,0x4000)[8] dtype=f32 count=8 value=1.0 partitions=128
engine pool
  memset dst=sbuf(0,0x4000)[8] dtype=f32 count=8 value=2.0 partitions=128
"""


def graph(x):
    """A matmul, a table, a gather and a loop on the chip."""
    y = jnp.exp(x @ x.T / 8)[(x[:, 0] > 0).astype(int)]
    return jax.lax.while_loop(lambda y: y.max() > 0.1, lambda y: y / 2, y)


@nki.jit
def tripled(x):
    y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(y, nl.multiply(nl.load(x), 3.0))
    return y


def json_commands(neff, graph):
    """By the name of the file that each one's output is saved in."""
    return {
        "verify.json": ["verify", neff, "--hlo", graph, "--json"],
        "check.json": ["check", neff, "--json"],
        "findings.json": ["check", "race.tasm", "--json"],
        "inspect.json": ["inspect", neff, "--json"],
        "profile.json": ["profile", neff, "--json"],
        "ls.json": ["ls", "--json"],
    }


def save_record(opentrn):
    """This process's record while it has a model loaded, and what `top` makes of it."""
    with tempfile.TemporaryDirectory() as state:
        os.environ.update(OPENTRN_STATE_DIR=state, NEURON_RT_NUM_CORES="1", NEURON_LOGICAL_NC_CONFIG="1")
        nrt = ctypes.CDLL("libnrt.so.1")
        neff = Path("trn2.neff").read_bytes()
        assert nrt.nrt_init(1, 0, 0) == 0
        assert nrt.nrt_load(neff, ctypes.c_size_t(len(neff)), 0, 1, ctypes.byref(ctypes.c_void_p())) == 0
        Path("top.json").write_bytes(opentrn("top", "--json", "--interval", "0.1"))
        [record] = (file.read_bytes() for file in Path(state).glob("*.process"))
        counters = np.frombuffer(record[4096:], np.uint64).tolist()
        Path("record.json").write_text(json.dumps({"header": record[:4096].decode().rstrip(), "counters": counters}))
        nrt.nrt_close()
        for name in "OPENTRN_STATE_DIR", "NEURON_RT_NUM_CORES", "NEURON_LOGICAL_NC_CONFIG":
            del os.environ[name]


def main(command):
    def opentrn(*arguments):
        return subprocess.run([command, *arguments], check="race.tasm" not in arguments, stdout=subprocess.PIPE).stdout

    np.save("input0.npy", X)
    Path("race.tasm").write_text(RACE)
    Path("graph.hlo").write_text(jax.jit(graph).lower(X).as_text(dialect="hlo"))
    Path("kernel.hlo").write_text(jax.jit(lambda x: tripled(x) + 1).lower(X).as_text(dialect="hlo"))
    for chip in "trn1", "trn2", "trn3":
        opentrn("compile", "graph.hlo", "--target", chip, "--output", f"{chip}.neff")
    opentrn("compile", "kernel.hlo", "--output", "kernel.neff")
    opentrn("disasm", "kernel.neff", "--output", "assembly")
    opentrn("profile", "trn2.neff", "--ntff", "trn2.ntff")
    opentrn("profile", "kernel.neff", "--perfetto", "perfetto.json")
    save_record(opentrn)
    for name in "outputs.safetensors", "outputs.npz":
        opentrn("run", "trn2.neff", "--inputs", "input0.npy", "--outputs", name, "--report", "report.json")
    for name, arguments in json_commands("trn2.neff", "graph.hlo").items():
        Path(name).write_bytes(opentrn(*arguments))
    os.environ["OPENTRN_CACHE"] = "cache"
    executable = jax.jit(lambda x: 2 * x + 1).lower(X).compile().runtime_executable()
    Path("executable.bin").write_bytes(executable.serialize())


if __name__ == "__main__":
    own_command = Path(sys.argv[1]).resolve()
    os.makedirs(sys.argv[2])
    os.chdir(sys.argv[2])
    main(own_command)

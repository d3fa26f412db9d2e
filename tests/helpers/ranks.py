"""Writes programs of collectives, and runs them on every transport."""

import os
import shutil
import socket
import subprocess

import numpy as np
import pytest
from harness import COMMAND, opentrn
from workbench import TYPE_NAMES

LAUNCHERS = {
    "mpich": ["mpiexec.mpich"],
    "openmpi": ["mpiexec.openmpi", "--oversubscribe", "--allow-run-as-root", "--mca", "btl", "self,vader"],
}
# Keeps both libraries off the network.
LOCAL = {"UCX_TLS": "self,sm", "HYDRA_IFACE": "lo", "OMPI_MCA_pml": "ob1", "OMPI_MCA_oob_tcp_if_include": "lo"}


def type_name(dtype):
    dtype = np.dtype(dtype)
    return TYPE_NAMES.get(dtype.name, f"{dtype.kind}{8 * dtype.itemsize}")


class Program:
    """One stream of instructions. Each input has an array for every rank."""

    def __init__(self, folder, ranks):
        self.folder, self.ranks = folder, ranks
        self.inputs, self.outputs, self.head, self.lines, self.started = {}, {}, [], [], 0

    def input(self, arrays):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = arrays
        return name

    def output(self, dtype, count):
        name = f"y{len(self.outputs)}"
        self.outputs[name] = (np.dtype(dtype), count)
        return name

    def collective(self, kind, arrays, count, op="bypass", group=0, more="", extension=""):
        x, y = self.input(arrays), self.output(arrays[0].dtype, count)
        self.start(
            f"collective2 kind={kind} op={op} dtype={type_name(arrays[0].dtype)} src0=var({x},0)"
            f" src0_loops=[{arrays[0].size}] {more}"
        )
        self.lines.append(f"collective_extension group={group} dst=var({y},0) dst_loops=[{count}] {extension}")
        return y

    def start(self, instruction):
        self.lines.append(f"{instruction} update=s8++")
        self.started += 1

    def variable(self, name):
        return 1 + [*self.inputs, *self.outputs].index(name)

    def save(self):
        """Tensors travel as bytes, since .npz files keep few types."""
        text = ["opentrn-asm 1", "target trn2"]
        text += [f"input {name} uint8[{arrays[0].nbytes}]" for name, arrays in self.inputs.items()]
        text += [f"output {name} uint8[{dtype.itemsize * count}]" for name, (dtype, count) in self.outputs.items()]
        text += [*self.head, "engine pool", *self.lines, f"nop wait=s8>={self.started}"]
        (self.folder / "program.tasm").write_text("\n".join(text) + "\n")
        for rank in range(self.ranks):
            arrays = {name: np.frombuffer(each[rank].tobytes(), np.uint8) for name, each in self.inputs.items()}
            np.savez(self.folder / f"in{rank}.npz", **arrays)
        return self.folder / "program.tasm"

    def run(self, *options, transport="threads"):
        """Returns each output, for every rank."""
        pattern = str(self.folder / (transport + "{rank}.npz"))
        run_on(transport, self.ranks, self.save(), "-i", self.folder / "in{rank}.npz", "-o", pattern, *options)
        files = [np.load(pattern.format(rank=rank)) for rank in range(self.ranks)]
        return {name: [file[name].view(dtype) for file in files] for name, (dtype, _) in self.outputs.items()}


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_tcp(root, rank, ranks, *args, **environment):
    command = [*COMMAND, "run", *args, "--transport", "tcp", "--root", root, "--rank", rank, "--ranks", ranks]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), env=os.environ | environment, **pipes)


def ended(process, status):
    """Returns its standard error."""
    try:
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == status, errors
    return errors


def mpiexec(library, *args):
    if not shutil.which(LAUNCHERS[library][0]):
        pytest.skip(f"{LAUNCHERS[library][0]} is not installed")
    command = list(map(str, [*LAUNCHERS[library], *args]))
    return subprocess.run(command, env=os.environ | LOCAL, capture_output=True, text=True, timeout=120)


def run_on(transport, ranks, *args, status=0):
    """Returns what all ranks wrote to standard error."""
    if transport == "threads":
        return opentrn("run", *args, "--ranks", ranks, status=status).stderr
    if transport == "tcp":
        root = free_address()
        processes = [start_tcp(root, rank, ranks, *args) for rank in range(ranks)]
        return "".join([ended(process, status) for process in processes])
    done = mpiexec(transport, "-n", ranks, *COMMAND, "run", *args, "--transport", "mpi")
    assert (done.returncode == 0) == (status == 0), done.stderr + done.stdout
    return done.stderr

"""Runs a graph on several ranks: compiled, on the reference evaluator, and on XLA's CPU devices."""

import json
import subprocess
import sys

import numpy as np
from harness import opentrn
from ranks import run_on

# In a process of its own, since XLA fixes its number of devices when it starts.
ON_XLA = """
import sys, jax, numpy as np
from jax._src.lib import _jax, xla_client
from jaxlib import _hlo
folder, count, replicas = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", count)
devices = jax.devices("cpu")
proto = _hlo.hlo_module_from_text(open(f"{folder}/xla.hlo").read()).as_serialized_hlo_module_proto()
code = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
options = xla_client.CompileOptions()
options.num_replicas, options.num_partitions = replicas, count // replicas
# The graph is already one rank's, so nothing is left to partition.
options.executable_build_options.use_spmd_partitioning = replicas < count
options.executable_build_options.debug_options.xla_disable_hlo_passes = "spmd-partitioning,sharding-propagation"
options.device_assignment = xla_client.DeviceAssignment.create(np.arange(count).reshape(replicas, -1))
program = devices[0].client.compile_and_load(code, xla_client.DeviceList(tuple(devices)), options)
sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, "d"), jax.sharding.PartitionSpec())
arguments = []
for name in np.load(f"{folder}/in0.npz"):
    shards = [jax.device_put(np.load(f"{folder}/in{rank}.npz")[name], device) for rank, device in enumerate(devices)]
    arguments.append(jax.make_array_from_single_device_arrays(shards[0].shape, sharding, shards))
results = program.execute_sharded(arguments).disassemble_into_single_device_arrays()
for rank in range(count):
    np.savez(f"{folder}/xla{rank}.npz", **{f"output{n}": each[rank] for n, each in enumerate(results)})
"""


def save(folder, inputs):
    for rank, arrays in enumerate(inputs):
        np.savez(folder / f"in{rank}.npz", **arrays)


def run(folder, program, inputs, transport="threads"):
    """Takes and gives a dictionary of arrays for each rank."""
    save(folder, inputs)
    run_on(transport, len(inputs), program, "-i", folder / "in{rank}.npz", "-o", folder / "out{rank}.npz")
    return [dict(np.load(folder / f"out{rank}.npz")) for rank in range(len(inputs))]


def on_xla(folder, graph, inputs, replicas=None):
    """A list of arrays for each rank."""
    save(folder, inputs)
    (folder / "xla.hlo").write_text(graph)
    counts = map(str, [len(inputs), replicas or len(inputs)])
    subprocess.run([sys.executable, "-c", ON_XLA, folder, *counts], check=True, timeout=120)
    return [list(np.load(folder / f"xla{rank}.npz").values()) for rank in range(len(inputs))]


def compiled(folder, graphs):
    """The names of the NEFF and the graph, from one graph or a list with one for each rank."""
    is_shared = not isinstance(graphs, list)
    for rank, graph in enumerate([graphs] if is_shared else graphs):
        (folder / f"{rank}.hlo").write_bytes(graph if isinstance(graph, bytes) else graph.encode())
        opentrn("compile", folder / f"{rank}.hlo", "--output", folder / f"{rank}.neff")
    stem = "0" if is_shared else "{rank}"
    return folder / f"{stem}.neff", folder / f"{stem}.hlo"


def assert_both_give(folder, graphs, inputs, expected):
    """The compiled graph gives exactly each rank's list of arrays, and the evaluator gives exactly the same."""
    neff, hlo = compiled(folder, graphs)
    for rank, (results, wanted) in enumerate(zip(run(folder, neff, inputs), expected, strict=True)):
        assert len(results) == len(wanted)
        for number, array in enumerate(wanted):
            result = results[f"output{number}"].reshape(np.shape(array))
            np.testing.assert_array_equal(result, array, f"output {number} of rank {rank}")
    options = ["--ranks", len(inputs), "-i", folder / "in{rank}.npz", "--tolerance", 0, "--json"]
    outputs = json.loads(opentrn("verify", neff, "--hlo", hlo, *options).stdout)["outputs"]
    assert [(each["rank"], each["error"]) for each in outputs] == [
        (r, 0) for r, own in enumerate(expected) for _ in own
    ]

"""A 64 MiB all-reduce on 2 MPI ranks beside `MPI_Allreduce`, and the memory of 64 ranks.

usage: python -m benchmarks collectives

Our time is the whole execution of a program of several all-reduces, as its report gives it, over their number. So it
includes the first touch of each buffer, which the peer's leaves out.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from conformance.clock import REPEATS
from conformance.command import COMMAND, EXAMPLES, ROOT, peak_bytes

COUNT = 16 << 20
ROUNDS = 10
LIBRARIES = {"mpich": [], "openmpi": ["--oversubscribe", "--allow-run-as-root"]}


def all_reduce(folder: Path, library: str) -> None:
    program = folder / "sums.tasm"
    report = folder / "report.json"
    peer = folder / "peer"
    lines = ["opentrn-asm 1", "target trn2", f"input x float32[{COUNT}]", f"output y float32[{COUNT}]", "engine pool"]
    lines += [f"all_reduce op=add dtype=f32 src=1 dst=2 count={COUNT} update=s8++"] * ROUNDS
    program.write_text("\n".join([*lines, f"nop wait=s8>={ROUNDS}\n"]))
    subprocess.run([f"mpicc.{library}", "-O2", "-o", peer, ROOT / "benchmarks/all_reduce.c"], check=True)

    def launch(*command: object) -> bytes:
        return subprocess.check_output([f"mpiexec.{library}", *LIBRARIES[library], "-n", "2", *map(str, command)])

    ours = []
    theirs = []
    for _ in range(REPEATS):
        launch(*COMMAND, "run", program, "--random-inputs", "--transport", "mpi", "--report", report)
        ours.append(json.loads(report.read_text())["seconds"] / ROUNDS)
        theirs.append(float(launch(peer, COUNT, ROUNDS)))
    best = min(ours)
    rival = min(theirs)
    print(
        f"{library}: {1e3 * best:.1f} ms; MPI_Allreduce {1e3 * rival:.1f} ms ({best / rival:.2f}x; the target is 1.5x)"
    )


def memory(folder: Path) -> None:
    program = folder / "block.hlo"
    text = (EXAMPLES / "tensor_parallel_block.hlo").read_text()
    program.write_text(text.replace("replica_count=4", "replica_count=64").replace("{{0,1,2,3}}", "{}"))
    peak = peak_bytes("run", program, "--random-inputs", "--outputs", folder / "{rank}.safetensors")
    print(f"a transformer block on 64 ranks: {peak / 1e9:.2f} GB at most (the target is 4)")


if __name__ == "__main__":
    os.environ.setdefault("UCX_TLS", "self,sm")
    with tempfile.TemporaryDirectory() as name:
        for library in LIBRARIES:
            if shutil.which(f"mpicc.{library}"):
                all_reduce(Path(name), library)
            else:
                print(f"{library}: skipped, as it is not installed")
        memory(Path(name))

"""The time and memory of `opentrn check`.

python benchmarks/sanitizer.py [NEFF...]

For each NEFF, whole processes of `check` and of `run` on the same made-up inputs, the best of three. Then the processor
time for each instruction of generated programs of growing length, which stays level if the check is linear.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OPENTRN = os.environ.get("OPENTRN", str(ROOT / "target/release/opentrn"))
LENGTHS = [20_000, 80_000, 320_000]


def measure(*arguments: object) -> tuple[float, float, int]:
    """Seconds on the clock, seconds of processor time, and peak bytes."""
    start = time.perf_counter()
    child = subprocess.Popen([OPENTRN, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 1):
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def compare(neff: str) -> None:
    pairs = [(measure("run", neff, "--random-inputs"), measure("check", neff)) for _ in range(3)]
    run, check = (min(results) for results in zip(*pairs, strict=True))
    ratio = check[0] / run[0]
    print(f"{Path(neff).name}: run {run[0]:.2f} s, check {check[0]:.2f} s ({ratio:.2f}x), {check[2] / 1e6:.0f} MB")


def relay(length: int, kind: str) -> str:
    """Two engines pass a ring of 512 tiles between them, and a DMA stores every 16th."""
    lines: dict[str, list[str]] = {"dve": [], "pool": [], "sp": []}
    for n in range(length):
        engine, own, other = [("dve", 3, 4), ("pool", 4, 3)][n % 2]
        dst, src = (f"sbuf(0,{0x4000 + 64 * (tile % 512)})[16]" for tile in (n, n - 1))
        wait = "" if kind == "racy" else f"wait=s{other}>={(n + 1) // 2}"
        first = f"memset dst={dst} dtype=f32 value={'inf' if kind == 'infinite' else 1.0}"
        work = f"tensor_scalar op0=add scalar0=1.0 dst={dst} dst_type=f32 src={src} src_type=f32"
        lines[engine].append(f"{work if n else first} partitions=32 {wait} update=s{own}++")
        if n % 16 == 15:
            near = f"src=var(SB,{0x4000 + 64 * (n % 512)}) src_run=64 src_loops=[32:0x40000] src_type=f32"
            far = f"dst=var(y,{n // 16 * 64}) dst_run=64 dst_loops=[32:{4 * length}] dst_type=f32"
            lines["sp"].append(f"dma {near} {far} semaphore=8 increment=16 wait=s4>={(n + 1) // 2}")
            lines["dve"].append(f"nop wait=s8>={max(0, n - 255)}")
    streams = (f"engine {engine}\n" + "\n".join(stream) for engine, stream in lines.items())
    return "\n".join(["opentrn-asm 1", "target trn2", f"output y float32[32,{length}]", *streams])


def scaling(folder: Path, kind: str) -> None:
    figures = []
    for length in LENGTHS:
        (folder / "relay.tasm").write_text(relay(length, kind))
        measure("asm", folder / "relay.tasm", "--output", folder / "relay.neff")
        seconds = min(measure("check", folder / "relay.neff", "--threads", 1)[1] for _ in range(2))
        figures.append(f"{length}: {1e6 * seconds / length:.1f} us each")
    print(f"{kind}:", "; ".join(figures))


def main() -> None:
    for neff in sys.argv[1:]:
        compare(neff)
    with tempfile.TemporaryDirectory() as folder:
        for kind in "sound", "racy", "infinite":
            scaling(Path(folder), kind)


if __name__ == "__main__":
    main()

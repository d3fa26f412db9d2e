"""The sanitizer's processor time for each instruction of longer and longer programs, which should stay level.

usage: python -m benchmarks check-growth
"""

import tempfile
from functools import partial
from pathlib import Path

from conformance.clock import least
from conformance.command import JUDGED, call

LENGTHS = [20_000, 80_000, 320_000]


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
        call("asm", folder / "relay.tasm", "--output", folder / "relay.neff")
        seconds = least(partial(call, "check", folder / "relay.neff", "--threads", 1, statuses=JUDGED)).cpu_seconds
        figures.append(f"{length}: {1e6 * seconds / length:.1f} us each")
    print(f"{kind}:", "; ".join(figures))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for kind in "sound", "racy", "infinite":
            scaling(Path(folder), kind)


if __name__ == "__main__":
    main()

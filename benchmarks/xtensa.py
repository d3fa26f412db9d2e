"""The GPSIMD core's speed, beside qemu-xtensa on the same C.

usage: python -m benchmarks xtensa

Both times are of whole processes, the best of three. The count of instructions is opentrn's. Exits 1 below 100 million
a second.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import gpsimd  # type: ignore[import-not-found]
import numpy as np

from conformance.clock import least

WORDS = 1 << 14
HEAD = f"#include <stdint.h>\n#include <stdlib.h>\n#include <string.h>\n#define N {WORDS}\n"
WORKLOADS = {
    "CRC, in registers": """
        void work(const uint32_t *in, uint32_t *out) {
            memset(out, 0, 4 * N);
            uint32_t sum = in[0];
            for (int n = 0; n < 60000000; n++) sum = sum >> 1 ^ (-(sum & 1) & 0xedb88320);
            out[0] = sum;
        }""",
    "qsort, in private memory": """
        static int order(const void *a, const void *b) { return (*(int *)a > *(int *)b) - (*(int *)a < *(int *)b); }
        static uint32_t copy[N];
        void work(const uint32_t *in, uint32_t *out) {
            for (int round = 0; round < 50; round++) memcpy(copy, in, sizeof copy), qsort(copy, N, 4, order);
            memcpy(out, copy, sizeof copy);
        }""",
    "histogram, in HBM": """
        void work(const uint32_t *in, uint32_t *out) {
            memset(out, 0, 4 * N);
            for (int round = 0; round < 2000; round++)
                for (int n = 0; n < N; n++) out[(in[n] + round) % N]++;
        }""",
    "float32 dot product": """
        void work(const uint32_t *in, uint32_t *out) {
            memset(out, 0, 4 * N);
            float sum = 0;
            for (int round = 0; round < 80; round++)
                for (int n = 1; n < N; n++) sum += (float)(int8_t)in[n] * (float)(int16_t)in[n - 1];
            out[0] = sum;
        }""",
}


def measure(name: str, source: str, folder: Path) -> float:
    words = np.random.default_rng(0).integers(0, 2**32, WORDS, np.uint32)
    report = folder / "report.json"
    library = gpsimd.build(folder, {"work.c": HEAD + source, "operator.c": gpsimd.AS_OPERATOR}, "--cores", 1)
    linux = gpsimd.build_for_qemu(folder, ["work.c"], WORDS, WORDS)
    on_opentrn = partial(gpsimd.call, library, "work", [words], [words], "--report", report, cores=1)
    on_qemu = partial(gpsimd.on_qemu, linux, words)
    np.testing.assert_array_equal(on_opentrn()[0], on_qemu())
    ours, theirs = (least(side).seconds for side in (on_opentrn, on_qemu))
    millions = json.loads(report.read_text())["gpsimd"]["instructions"] / 1e6
    print(
        f"{name}: {millions / ours:.0f} million a second; QEMU {millions / theirs:.0f} ({ours / theirs:.1f}x its time)"
    )
    return millions / ours


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        slowest = min(measure(name, source, Path(scratch)) for name, source in WORKLOADS.items())
    sys.exit(slowest < 100)

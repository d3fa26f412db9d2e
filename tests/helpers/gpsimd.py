"""Builds custom operators, and calls them from assembly on opentrn or from a Linux program on QEMU."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, opentrn

GUEST = ROOT / "crates/xtensa/guest"
COMPILER = "xtensa-lx106-elf-gcc"
SPECS = Path("/usr/lib/xtensa-lx106-elf/picolibc.specs")
# The core in QEMU that has the most of the Q7's options.
QEMU = ["qemu-xtensa", "-cpu", "de233_fpu"]
TYPE_CODES = {"uint64": 1, "uint8": 3, "uint16": 5, "int32": 8, "uint32": 9, "float32": 10, "int64": 12}

needs_compiler = pytest.mark.skipif(
    not (shutil.which(COMPILER) and SPECS.exists()), reason="needs gcc-xtensa-lx106 and picolibc-xtensa-lx106-elf"
)
needs_qemu = pytest.mark.skipif(not shutil.which(QEMU[0]), reason="needs qemu-user")


def build(folder, sources, *options):
    """`sources` maps file names to their text."""
    for name, text in sources.items():
        (folder / name).write_text(text)
    opentrn("custom-op", "build", *(folder / name for name in sources), "-o", folder / "library.elf", *options)
    return folder / "library.elf"


def manifest(library, function, cores=8, **changes):
    """`library` is one file, or a list with one for each core."""
    entry = {"total_cpus": cores, "functions": [{"name": function, "opcode": 0x85}]}
    return "".join(
        f"ucode_lib {file.name} {json.dumps(entry | {'library': file.name, 'cpu_id': core} | changes)}\n"
        for core, file in enumerate(library if isinstance(library, list) else [library] * cores)
    )


def argument(array, location, storage):
    if max(array.shape, default=1) > 0xFFFF:
        kind, shape = 2, [half for size in array.shape for half in (size & 0xFFFF, size >> 16)]
    else:
        kind, shape = 0, list(array.shape or [1])
    shape, storage = (",".join(map(str, values)) for values in (shape + [0] * (8 - len(shape)), storage))
    return (
        f"custom_argument kind=tensor location={location} shape_kind={kind} dtype={TYPE_CODES[array.dtype.name]} "
        f"shape=[{shape}] storage=[{storage}]\n"
    )


def declarations(inputs, outputs):
    """Inputs are x0, x1, ... and outputs y0, y1, ...; their variables are numbered in that order from 1."""
    text = "opentrn-asm 1\ntarget trn1\n"
    for role, letter, arrays in ("input", "x", inputs), ("output", "y", outputs):
        text += "".join(f"{role} {letter}{n} {each.dtype.name}{list(each.shape)}\n" for n, each in enumerate(arrays))
    return text


def program(library, function, inputs, outputs, cores=8, **changes):
    """One call with every tensor in HBM. `outputs` are arrays of the right types and shapes."""
    text = declarations(inputs, outputs) + manifest(library, function, cores, **changes)
    text += f"engine pool\ncustom_call arguments={len(inputs)} payloads={len(inputs) + len(outputs)}\n"
    for first, arrays in (1 + len(inputs), outputs), (1, inputs):
        text += "".join(argument(each, 2, [0, 0x10000000 | n, each.size, 0]) for n, each in enumerate(arrays, first))
    path = (library[0] if isinstance(library, list) else library).parent / "call.tasm"
    path.write_text(text)
    return path


def through_sbuf(library, x):
    """Calls `reverse` on a float32[37,129] that lies in 37 partitions."""
    path = library.parent / "sbuf.tasm"
    path.write_text(
        declarations([x], [x])
        + manifest(library, "reverse")
        + "queue q semaphores=[s8,s9]\n"
        + "block q 0 semaphore=s8\ncopy from=x0(0)[516,37:516] to=SB(3,0x100)[516,37:0x40000]\n"
        + "block q 1 semaphore=s9\ncopy from=SB(64,0x800)[516,37:0x40000] to=y0(0)[516,37:516]\n"
        + "engine sp\ntrigger queue=q\ntrigger queue=q block=1 wait=s3>=1\nnop wait=s9>=16\n"
        + "engine pool\ncustom_call arguments=1 payloads=2 wait=s8>=16\n"
        + argument(x, 1, [64 * 0x40000 + 0x800, x.size, 37, 129])
        + argument(x, 1, [3 * 0x40000 + 0x100, x.size, 37, 129]).replace("\n", " update=s3++\n")
    )
    return path


def run(path, inputs, *options, status=0):
    """Returns the outputs, or None after a failure, and what was written to standard error."""
    given, results = path.parent / "in.npz", path.parent / "out.npz"
    np.savez(given, **{f"x{n}": each for n, each in enumerate(inputs)})
    done = opentrn("run", path, *(["--inputs", given] if inputs else []), "--outputs", results, *options, status=status)
    saved = None if status else np.load(io.BytesIO(results.read_bytes()))
    return saved and [saved[f"y{n}"] for n in range(len(saved))], done.stderr


def call(library, function, inputs, outputs, *options, cores=8):
    return run(program(library, function, inputs, outputs, cores), inputs, *options)[0]


# Both call `void work(const uint32_t *in, uint32_t *out)`.
AS_OPERATOR = """
#include <opentrn.h>
void work(const uint32_t *in, uint32_t *out);
OPENTRN_OPERATOR(work) { work(call->inputs[0].data, call->outputs[0].data); }
"""
AS_LINUX_PROGRAM = """
#include <stdint.h>
enum { READ = 12, WRITE = 13, EXIT = 118 };
void work(const uint32_t *in, uint32_t *out);
static uint32_t in[IN_WORDS], out[OUT_WORDS];
static int linux_call(int number, int first, void *second, int third) {
    register int a2 __asm__("a2") = number, a6 __asm__("a6") = first, a4 __asm__("a4") = third;
    register void *a3 __asm__("a3") = second;
    __asm__ volatile(".byte 0x00, 0x50, 0x00" : "+r"(a2) : "r"(a6), "r"(a3), "r"(a4) : "memory");
    return a2;
}
static void move(int number, int file, char *next, char *end) {
    for (int moved = 1; next < end && moved > 0; next += moved) moved = linux_call(number, file, next, end - next);
}
void linux_start(void) {
    move(READ, 0, (char *)in, (char *)(in + IN_WORDS));
    work(in, out);
    move(WRITE, 1, (char *)out, (char *)(out + OUT_WORDS));
    linux_call(EXIT, 0, 0, 0);
}
"""
# None of QEMU's cores has this instruction.
MULUH = """
static inline u32 muluh(u32 a, u32 b) {
    u32 inner = (a >> 16) * (b & 0xffff) + ((a & 0xffff) * (b & 0xffff) >> 16);
    return (a >> 16) * (b >> 16) + (inner >> 16) + (((a & 0xffff) * (b >> 16) + (inner & 0xffff)) >> 16);
}
"""


def build_for_qemu(folder, names, in_words, out_words, *flags):
    """QEMU has a gigabyte of addresses, so the same sources are linked again, lower."""
    (folder / "linux.c").write_text(AS_LINUX_PROGRAM)
    script = (GUEST / "operator.ld").read_text().replace("0x84080000", "0x04080000")
    script = script.replace(".opentrn : {", ".opentrn ALIGN(4096) : {")
    heap = ".heap (NOLOAD) : { __heap_start = .; . += 64K; } >private :data"
    (folder / "linux.ld").write_text(script.replace("__heap_start = .;", heap))
    (folder / "arithmetic.c").write_text((GUEST / "arithmetic.c").read_text().replace("NATIVE(muluh, 0xa2)", MULUH))
    command = [COMPILER, f"--specs={SPECS}", "--picolibc-buildtype=release", "-O2", "-mlongcalls", "-nostartfiles"]
    command += [
        "-mtext-section-literals",
        "-ffunction-sections",
        f"-I{GUEST}",
        "-Tlinux.ld",
        "-olinux.elf",
    ]
    command += [f"-DIN_WORDS={in_words}", f"-DOUT_WORDS={out_words}", "-Wl,--defsym=opentrn_cores=1,-e,linux_start"]
    command += [GUEST / "runtime.c", "arithmetic.c", "linux.c", *names, *flags]
    subprocess.run(command, cwd=folder, check=True, timeout=120)
    return folder / "linux.elf"


def on_qemu(elf, words, *options):
    done = subprocess.run([*QEMU, *options, elf], input=words.tobytes(), capture_output=True, check=True, timeout=120)
    return np.frombuffer(done.stdout, np.uint32)


def nms_problem(classes, n):
    """Boxes that often overlap, and scores that often tie."""
    rng = np.random.default_rng(n)
    corners = rng.uniform(0, 50, (n, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0, 40, (n, 2))]).astype(np.float32)
    return boxes, rng.random((classes, n), np.float32).round(2), np.array(0.3, np.float32)


def nms(boxes, scores, threshold, most):
    """What examples/operators/nms.c must give."""
    low, high = np.maximum(boxes[:, None, :2], boxes[:, :2]), np.minimum(boxes[:, None, 2:], boxes[:, 2:])
    both = np.maximum(high - low, 0).prod(-1)
    overlaps = both / (both.diagonal()[:, None] + both.diagonal() - both) > threshold
    kept = np.full((len(scores), most), -1, np.int32)
    for row, order in zip(kept, np.argsort(-scores, kind="stable"), strict=True):
        for place in range(most):
            if order.size:
                row[place], order = order[0], order[1:][~overlaps[order[0], order[1:]]]
    return [kept, (kept >= 0).sum(1, dtype=np.int32)]

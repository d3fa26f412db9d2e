"""trn3's kernel call: libraries that we build, and one that only follows what was measured on a chip."""

import json
import re
import struct
import subprocess

import gpsimd
import harness
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from gpsimd import needs_compiler
from harness import EXAMPLES, members
from nki.gpsimd import call as nki_call
from workbench import assert_bits, normal

pytestmark = needs_compiler
SOURCE = r"""
#include <opentrn.h>
#include <stdlib.h>
#define OUT(n) OPENTRN_AT(uint32_t, call->outputs, n)

OPENTRN_OPERATOR(reverse) {
    const opentrn_tensor *in = call->inputs, *out = call->outputs;
    opentrn_range mine = opentrn_share(in->elements);
    for (uint32_t n = mine.begin; n < mine.end; n++)
        OPENTRN_AT(float, out, n) = OPENTRN_AT(float, in, in->elements - 1 - n);
}

static uint32_t calls = 40;
OPENTRN_OPERATOR(count) {
    void *volatile small = malloc(60000), *volatile more = malloc(60000);
    OUT(opentrn_core_id()) = OPENTRN_AT(uint32_t, call->inputs, opentrn_core_id()) + ++calls + (small && !more);
    if (opentrn_core_id() == 0) printf("%u cores\n", (unsigned)opentrn_core_count());
    exit(0);
}

static uint32_t deeper(volatile uint32_t *n) { volatile uint32_t next = *n + 1; return next ? deeper(&next) + *n : 0; }
OPENTRN_OPERATOR(recurse) { volatile uint32_t n = 0; OUT(0) = deeper(&n); }
OPENTRN_OPERATOR(overrun) { OUT(8) = 1; }
OPENTRN_OPERATOR(fail) { opentrn_fail("no %d", 3); }
OPENTRN_OPERATOR(bundle) { __asm__ volatile(".byte 0x4f, 0x80, 0xa0, 0x80, 0, 0, 0, 0"); }
OPENTRN_OPERATOR(exclusive) { __asm__ volatile(".byte 0x20, 0x41, 0xf1"); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    sources = {"test.c": SOURCE, "nms.c": (EXAMPLES / "operators/nms.c").read_text()}
    return gpsimd.build(tmp_path_factory.mktemp("kernels"), sources, "--target", "trn3", "--", "-Wall", "-Wextra")


def twice(folder, library, name, target="trn3", status=0):
    """Compiles two calls in a row."""
    call = f'custom_call_target="OpentrnOperator", backend_config="{name}@{library}"'
    (folder / "graph.hlo").write_text(
        f"HloModule m\nENTRY main {{\nx = u32[8] parameter(0)\ny = u32[8] custom-call(x), {call}\n"
        f"ROOT z = u32[8] custom-call(y), {call}\n}}"
    )
    done = harness.opentrn("compile", folder / "graph.hlo", "--target", target, "-o", folder / "a.neff", status=status)
    return done.stderr if status else folder / "a.neff"


def readelf(path):
    command = ["xtensa-lx106-elf-readelf", "--wide", "--segments", "--notes", "--dynamic", path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout


def test_the_neff_has_the_chips_packaging(library, tmp_path):
    neff = twice(tmp_path, library, "count")
    files = members(neff)
    definition = json.loads(files["sg00/def.json"])
    pool = json.loads(files[f"sg00/{definition['pool']}"])
    kernels = json.loads(files[f"sg00/{pool['gpsimd_kernels_def']}"])
    assert "ucode_lib" not in definition and [each["name"] for each in kernels] == ["count__s0", "count__s1"]
    slots = np.frombuffer(files[f"sg00/{pool['instr']}"], np.uint8).reshape(-1, 64)
    calls = slots[slots[:, 0] == 0x85]
    assert 0x86 not in slots[:, 0] and calls[:, 12].tolist() == [0, 1] and not calls[:, 13:].any()

    (tmp_path / "packed.so").write_bytes(files[kernels[0]["lib"].removeprefix("/")])
    told = readelf(tmp_path / "packed.so")
    segments = re.findall(r"(LOAD|DYNAMIC) +\w+ 0x(0[123]000000) \w+ \w+ \w+ (...)", told)
    assert segments == [
        ("LOAD", "01000000", "R E"),
        ("LOAD", "02000000", "RWE"),
        ("LOAD", "03000000", " WE"),
        ("DYNAMIC", "03000000", "RW "),
    ]
    assert "Build ID" in told and "(RELA)" in told and b"count__s1\0".hex(" ") in told
    assert re.search(r"count__s1:\n.*entry a1, 32\n", harness.opentrn("disasm", tmp_path / "packed.so").stdout)

    harness.opentrn("disasm", neff, "-o", tmp_path / "text")
    harness.opentrn("asm", tmp_path / "text", "-o", tmp_path / "b.neff")
    again = members(tmp_path / "b.neff")
    assert all(again[name] == files[name] for name in files if "kernels" in name)


def test_a_library_taken_from_a_neff_forgets_that_programs_tensors(library, tmp_path):
    files = members(twice(tmp_path, library, "reverse"))
    (tmp_path / "packed.so").write_bytes(files["sg00/kernels0.so"])
    call = f'custom_call_target="OpentrnOperator", backend_config="reverse@{tmp_path}/packed.so"'
    graph = tmp_path / "longer.hlo"
    graph.write_text(
        f"HloModule m\nENTRY main {{\nx = f32[20] parameter(0)\nROOT y = f32[20] custom-call(x), {call}\n}}"
    )
    harness.opentrn("compile", graph, "--target", "trn3", "-o", tmp_path / "longer.neff")
    x = np.arange(20, dtype=np.float32)
    [got] = opentrn.load(tmp_path / "longer.neff").run([x]).values()
    assert got.tolist() == x[::-1].tolist()


@pytest.mark.parametrize("cores", [1, 8])
def test_each_call_has_fresh_globals_and_a_heap(tmp_path, cores, capfd):
    library = gpsimd.build(tmp_path, {"test.c": SOURCE}, "--target", "trn3", "--cores", cores)
    model = opentrn.load(twice(tmp_path, library, "count"))
    for _ in range(2):
        [got] = model.run([np.arange(8, dtype=np.uint32)]).values()
        assert got[:cores].tolist() == list(range(84, 84 + cores))
    assert capfd.readouterr().err == f"[gpsimd 0] {cores} cores\n" * 4


def test_an_example_runs_from_numpy(library, monkeypatch):
    monkeypatch.setenv("OPENTRN_TARGET", "trn3")
    problem = gpsimd.nms_problem(3, 40)
    expected = gpsimd.nms(*problem, 6)
    got = opentrn.operators.load(library)["nms"](*problem, outputs=expected)
    assert [each.tolist() for each in got] == [each.tolist() for each in expected]


def test_nki_passes_tiles_and_hbm(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_TARGET", "trn3")
    (tmp_path / "test.c").write_text(SOURCE)
    built = opentrn.operators.build(tmp_path / "test.c")
    assert (
        b"Neuron\0" in built.elf and b"Neuron\0" not in opentrn.operators.build(tmp_path / "test.c", target="inf2").elf
    )
    reverse = built["reverse"]

    @nki.jit
    def kernel(x):
        tile, turned = (nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf) for _ in range(2))
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nisa.dma_copy(dst=tile, src=x)
        nki_call(reverse, turned, tile)
        nisa.tensor_tensor(dst=turned, data1=turned, data2=nl.add(tile, tile), op=nl.add)
        nki_call(reverse, out, turned)
        return out

    x = normal(37, 130)
    assert_bits(kernel(x), x + 2 * x[::-1, ::-1])


@pytest.mark.parametrize(
    "name, status, cause",
    [
        ("recurse", 1, "the stack of 143 KiB overflowed"),
        ("overrun", 1, "byte 32 of the tensor at 0xe0000000, which has 32 bytes"),
        ("fail", 1, r"aborted: no 3\n.*<opentrn_operator_fail\+"),
        ("bundle", 3, "trn3's encodings of them are not known"),
        ("exclusive", 1, "hangs trn3's cores"),
    ],
)
def test_a_stop_names_its_cause(library, tmp_path, name, status, cause):
    said = harness.opentrn("run", twice(tmp_path, library, name), "--random-inputs", status=status).stderr
    assert re.search(cause, said), said


def test_what_the_chip_has_no_room_for_is_refused(library, tmp_path):
    assert "built for trn3, and this program is for trn2" in twice(tmp_path, library, "count", "trn2", status=3)
    (tmp_path / "big.c").write_text(SOURCE + "volatile char big[9000]; OPENTRN_OPERATOR(f) { big[0] = 1; }")
    said = harness.opentrn("custom-op", "build", tmp_path / "big.c", "--target", "trn3", status=2).stderr
    assert "bytes of data, and trn3 has room for 8192" in said


def test_a_library_in_our_own_convention_still_runs_on_trn3(tmp_path):
    neff = twice(tmp_path, gpsimd.build(tmp_path, {"test.c": SOURCE}, "--target", "trn2"), "reverse")
    x = np.arange(8, dtype=np.uint32)
    assert "sg00/ucode_lib.json" in members(neff) and opentrn.load(neff).run([x])["output0"].tolist() == x.tolist()


# Windowed, with `const16`, which this assembler lacks. Each core copies the record {calls so far, a2, a4, a6} to its
# partition by its integrated DMA. The record is followed by the descriptor, whose source is relocated.
FOREIGN = """
    .begin no-transform
    .macro const16 register, value
    .byte \\register << 4 | 4
    .2byte \\value
    .endm
    .macro set_dma offset, register
    const16 9, 0x11
    const16 9, \\offset
    .byte \\register << 4, 0x79, 0x40
    .endm
    .byte 0x36, 0x41, 0x00, 0x0c, 0x02, 0x1d, 0xf0, 0
    .byte 0x36, 0x41, 0x00
    const16 8, 0
    const16 8, 0
    l32i a3, a8, 0
    addi a3, a3, 1
    s32i a3, a8, 0
    s32i a2, a8, 4
    s32i a4, a8, 8
    s32i a6, a8, 12
    const16 5, 0xd000
    const16 5, 0x100
    slli a4, a4, 18
    add a5, a5, a4
    s32i a5, a8, 24
    addi a8, a8, 16
    movi a7, 1
    set_dma 0x08, 8
    set_dma 0x14, 7
    set_dma 0x10, 7
    .byte 0x1d, 0xf0
    .end no-transform
"""
CALLS_TWICE = gpsimd.declarations([], [np.zeros((8, 4), np.uint32)]).replace("trn1", "trn3") + (
    'gpsimd_kernel foreign.so {"name": "record", "lib": "foreign.so"}\n'
    "queue q semaphores=[s8]\nblock q 0 semaphore=s8\ncopy from=SB(0,0x100)[16,8:0x40000] to=y0(0)[16,8:16]\n"
    "engine sp\ntrigger queue=q wait=s3>=2\nnop wait=s8>=16\n"
    "engine pool\ncustom_call update=s3++\ncustom_call wait=s3>=1 update=s3++\n"
)


def foreign_library(folder, build_id=True, descriptor=(1, 0, 0, 16, 0, 0, 0)):
    (folder / "code.s").write_text(FOREIGN)
    subprocess.run(["xtensa-lx106-elf-as", "code.s", "-o", "code.o"], cwd=folder, check=True)
    subprocess.run(["xtensa-lx106-elf-objcopy", "-Obinary", "-j.text", "code.o", "code"], cwd=folder, check=True)
    relocations = [0x0100000B, 35, 0x02000000, 0x0100000E, 20, 0x02000000, 0, 0, 0, 0x02000014, 5, 0x02000000]
    dynamic = struct.pack("<18I", 7, 0x03000018, 8, 48, 0, 0, *relocations)
    segments = [
        (1, 0x01000000, 5, (folder / "code").read_bytes().ljust(128, b"\0")),
        # A linker gives notes of different alignments a segment each.
        (4, 0, 4, struct.pack("<3I4s8s", 4, 8, 3, b"GNU", b"12345678") * build_id),
        (4, 0, 4, struct.pack("<3I8sI8s", 7, 11, 2, b"Neuron", 0x01000008, b"record")),
        (1, 0x02000000, 7, struct.pack("<16x7I36x", *descriptor)),
        (1, 0x03000000, 3, dynamic),
        (2, 0x03000000, 6, dynamic),
    ]
    file = struct.pack("<4s3B9x2H5I6H", b"\x7fELF", 1, 1, 1, 2, 94, 1, 0x01000000, 52, 0, 0x300, 52, 32, 6, 40, 0, 0)
    contents = b""
    for kind, address, flags, data in segments:
        file += struct.pack("<8I", kind, 244 + len(contents), address, address, len(data), len(data), flags, 4)
        contents += data
    (folder / "foreign.so").write_bytes(file + contents)


def test_a_foreign_kernel_keeps_its_globals_and_uses_the_integrated_dma(tmp_path):
    foreign_library(tmp_path)
    text = CALLS_TWICE
    path = tmp_path / "call.tasm"
    path.write_text(text)
    harness.opentrn("check", path)
    model = opentrn.load(path)
    for calls in 2, 4:
        assert model.run([])["y0"].tolist() == [[calls, 0x92B00, core, 0x80] for core in range(8)]

    for old, new, status, cause in [
        ('"record"', '"other"', 2, 'no operator "other", only record'),
        ('"lib"', '"external_lib"', 3, "whose library is not in the NEFF"),
        ("custom_call update", "custom_call payloads=1 update", 1, "no GpSimd kernel 1"),
        ("trn3", "trn2", 3, "known only for trn3"),
    ]:
        path.write_text(text.replace(old, new))
        assert cause in gpsimd.run(path, [], status=status)[1]
    path.write_text(text)
    foreign_library(tmp_path, build_id=False)
    assert "no GNU build ID" in gpsimd.run(path, [], status=2)[1]


@pytest.mark.parametrize(("row_bytes", "steps"), [(0, 5000), (16, 5000), (1000, 16 * 5000)])
def test_a_transfer_counts_against_the_limit_of_instructions(tmp_path, row_bytes, steps):
    """The kernel has some twenty instructions, and copies one row 5,000 times."""
    foreign_library(tmp_path, descriptor=(0x11, 0, 0, row_bytes, 0, 0, 5000))
    (path := tmp_path / "call.tasm").write_text(CALLS_TWICE)
    gpsimd.run(path, [], "--max-steps", steps + 100)
    assert "has not finished after" in gpsimd.run(path, [], "--max-steps", steps - 100, status=1)[1]

"""The GPSIMD core against QEMU, its disassembler against QEMU's and binutils', and its arithmetic against NumPy."""

import os
import re
import subprocess

import gpsimd
import ml_dtypes
import numpy as np
import pytest
import xtensa_sequences as sequences
from gpsimd import needs_compiler, needs_qemu
from harness import ROOT, opentrn
from workbench import assert_bits, random_bits

pytestmark = needs_compiler
SEED = int(os.environ.get("OPENTRN_TEST_SEED", "0"))


def both(folder, sources, words, out_words, *flags, qemu_options=()):
    """Runs `work` on opentrn and on QEMU."""
    library = gpsimd.build(folder, sources | {"operator.c": gpsimd.AS_OPERATOR}, "--cores", 1, "--", *flags)
    [ours] = gpsimd.call(library, "work", [words], [np.zeros(out_words, np.uint32)], cores=1)
    elf = gpsimd.build_for_qemu(folder, sources, words.size, out_words, *flags)
    return ours, gpsimd.on_qemu(elf, words, *qemu_options)


def instructions(listing, pattern):
    """By address, each as its mnemonic and operands, with numbers as 32-bit values."""

    def operand(text):
        text = text.strip().split(":")[0]
        return int(text, 0) & 0xFFFFFFFF if re.fullmatch(r"-?\d+|0x\w+", text) else text

    found = re.findall(pattern, listing, re.MULTILINE)
    return {int(at, 16): (name, *map(operand, filter(str.strip, rest.split(",")))) for at, name, rest in found}


def our_listing(elf):
    return instructions(opentrn("disasm", elf).stdout, r"^(\w{8})  \w+ +([a-z][\w.]*)([^<\n]*)")


@needs_qemu
def test_random_sequences_and_their_listing_agree_with_qemu(tmp_path):
    count, log = 300, tmp_path / "qemu.log"
    words = np.array(sequences.starting_values(count, SEED), np.uint32)
    sources = sequences.sources(count, 24, SEED)
    ours, theirs = both(tmp_path, sources, words, words.size, qemu_options=["-d", "in_asm", "-D", log])
    np.testing.assert_array_equal(ours.reshape(count, -1), theirs.reshape(count, -1))

    listed = our_listing(tmp_path / "linux.elf")
    executed = instructions(log.read_text(), r"^0x(\w{8}):\s+([a-z][\w.]*)([^\n]*)")
    executed = {at: each for at, each in executed.items() if each[0] != "syscall"}
    assert len({each[0] for each in executed.values()}) > 110
    assert {at: listed.get(at) for at in executed} == executed


@needs_qemu
@pytest.mark.parametrize("level", ["-O0", "-O2", "-Os"])
def test_compiled_c_agrees_with_qemu(tmp_path, level):
    words = random_bits(np.uint32, 256, seed=SEED)
    ours, theirs = both(tmp_path, {"work.c": (ROOT / "tests/operators/c/integers.c").read_text()}, words, 1024, level)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(ours[:256].view(np.int32), np.sort(words.view(np.int32)))
    assert ours[576] == 403


def windowed_assembly():
    """`work` calls a function that calls itself twice, far deeper than the 64 registers of a real core reach."""
    entry, retw, callx8 = (sequences.text(sequences.wide(word)) for word in (0x6136, 0x90, 0x8E0))
    return f"""
        .text
        .literal_position
        .align 4
    tree:
        {entry}
        bnez a2, 1f
        mov a2, a3
        .byte 0x1d, 0xf0
    1:  s32i a3, a1, 0
        addx2 a7, a3, a2
        addi a10, a2, -1
        xor a11, a7, a2
        movi a8, tree
        {callx8}
        mov a6, a10
        bgei a2, 8, 2f
        srli a10, a2, 1
        mov a11, a6
        movi a8, tree
        {callx8}
    2:  l32i a4, a1, 0
        addx4 a2, a10, a7
        sub a2, a2, a6
        xor a2, a2, a4
        {retw}
        .align 4
    outer:
        {entry}
        j 3f
        .align 4
    inner:
        {entry}
        mov a10, a2
        mov a11, a3
        movi a8, tree
        {callx8}
        mov a2, a10
        {retw}
    3:  mov a10, a2
        mov a11, a3
    4:  .byte 0x25 | (((inner - 4b - 1) >> 2) & 3) << 6, ((inner - 4b - 1) >> 4) & 255, 255
        mov a2, a10
        {retw}
        .align 4
        .global work
    work:
        addi a1, a1, -64
        addi a4, a1, -12
        addi a5, a1, 64
        s32i a5, a4, 0  # where a real core looks for room to spill this frame's registers
        s32i a0, a1, 0
        l32i a10, a2, 0
        l32i a11, a2, 4
        movi a8, outer
        {callx8}
        s32i a10, a3, 0
        l32i a0, a1, 0
        addi a1, a1, 64
        ret
    """


@needs_qemu
def test_register_windows_agree_with_qemu(tmp_path):
    def tree(depth, value):
        if depth == 0:
            return value
        mixed = 2 * value + depth
        first = tree(depth - 1, mixed ^ depth)
        second = first if depth >= 8 else tree(depth // 2, first)
        return (4 * second + mixed - first ^ value) & 0xFFFFFFFF

    ours, theirs = both(tmp_path, {"windows.s": windowed_assembly()}, np.array([300, 12345], np.uint32), 1)
    assert ours[0] == theirs[0] == tree(300, 12345)


def test_instructions_that_qemu_lacks(tmp_path):
    code = [
        0x123444, 0x567844,  # const16 a4, twice
        0xA05435,  # addi.a a5, a4, -96
        0xFF6550,  # mov.a a6, a5
        0xF14170, 0xF15140, 0x40A040,  # l32ex a7, a1; s32ex a4, a1; getex a4
        0xF15160, 0x40A060,  # s32ex a6, a1 with no load before it; getex a6
        0xA28920, 0xB29920,  # muluh a8, a9, a2; mulsh a9, a9, a2
    ]  # fmt: skip
    stores = "".join(f"s32i a{register}, a3, {4 * n}\n" for n, register in enumerate([5, 4, 6, 7, 8, 9]))
    body = sequences.text(b"".join(map(sequences.wide, code))) + "l32i a7, a1, 0\n" + stores
    source = ".text\n.align 4\n.global work\nwork:\naddi a1, a1, -16\nl32i a9, a2, 0\nl32i a2, a2, 4\n"
    source += body + "addi a1, a1, 16\nret\n"
    library = gpsimd.build(tmp_path, {"work.s": source, "operator.c": gpsimd.AS_OPERATOR}, "--cores", 1)
    [got] = gpsimd.call(library, "work", [np.uint32([0xFEDCBA98, 0x76543210])], [np.zeros(6, np.uint32)], cores=1)
    products = [left * 0x76543210 >> 32 & 0xFFFFFFFF for left in (0xFEDCBA98, 0xFEDCBA98 - 2**32)]
    assert got.tolist() == [0x12345678 - 96, 1, 0, 0x12345678, *products]


def test_the_listing_of_compiled_code_agrees_with_objdump(tmp_path):
    sources = {"work.c": (ROOT / "tests/operators/c/integers.c").read_text(), "operator.c": gpsimd.AS_OPERATOR}
    library = gpsimd.build(tmp_path, sources)
    text = subprocess.run(["xtensa-lx106-elf-objdump", "-d", library], capture_output=True, text=True, check=True)
    text = re.sub(r"\b(8\w{7}) <[^\n]*", r"0x\1", text.stdout)
    theirs, ours = instructions(text, r"^(\w{8}):\s+\w+\s+([a-z][\w.]*)([^\n]*)"), our_listing(library)
    # objdump does not know the Q7's divisions, and loses its footing after padding.
    shared = [at for at, each in ours.items() if at in theirs and each[0][:3] not in ("quo", "rem", "hal")]
    shared = [at for at in shared if ours[at][0] != "muluh"]
    assert len(shared) > 0.8 * len(ours) > 5000
    assert [ours[at] for at in shared] == [theirs[at] for at in shared]


def awkward_floats(dtype, count, rng):
    """Pairs: special values, any bits, and values near each other, where sums cancel and ties occur."""
    info, raw = np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    special = np.array([0, 1, 1 + info.eps, info.eps / 2, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan])
    special = np.concatenate([special, -special]).astype(dtype)
    pairs = [np.stack(np.meshgrid(special, special), -1).reshape(-1, 2), random_bits(dtype, count, 2, seed=SEED)]
    for scale in 1, 1e5, info.tiny, np.sqrt(info.tiny) / 64, info.max / 2**45:
        near = (rng.standard_normal((count, 2)) * scale * 2.0 ** rng.integers(-30, 30, (count, 2))).astype(dtype)
        pairs.append(
            (near.view(raw) & (~np.zeros((), raw) << rng.integers(0, info.nmant, (count, 2), raw))).view(dtype)
        )
    pairs.append(np.stack([pairs[2][:, 0], np.nextafter(-pairs[2][:, 0], dtype(1))], -1))
    return np.concatenate(pairs)


def test_software_arithmetic_is_numpys_to_the_last_bit(tmp_path):
    rng = np.random.default_rng(SEED)
    doubles, singles = awkward_floats(np.float64, 1000, rng), awkward_floats(np.float32, 1000, rng)
    integers = random_bits(np.int64, len(doubles), 2, seed=SEED) >> rng.integers(0, 62, doubles.shape)
    integers[integers == 0] = 1
    library = gpsimd.build(tmp_path, {"floats.c": (ROOT / "tests/operators/c/floats.c").read_text()})
    inputs = [doubles.view(np.uint64), singles, integers]
    [got] = gpsimd.call(library, "arithmetic", inputs, [np.zeros((len(doubles), 22), np.uint64)])

    (a, b), (x, y), (i, j), (u, v) = doubles.T, singles.T, integers.T, integers.view(np.uint64).T
    narrow = [i.astype(np.int32), i.astype(np.uint32)]
    with np.errstate(all="ignore"):
        expected = [a + b, a - b, a * b, a / b, *(each.astype(np.float64) for each in [x, *narrow])]
        expected += [x + y, x - y, x * y, x / y, *(each.astype(np.float32) for each in [a, *narrow])]
        expected += [u * v, u // v, u % v, (i - np.fmod(i, j)) // j, np.where(abs(a) < 2e9, a, 0).astype(np.int32)]
        expected += [np.where((each >= 0) & (each < 4e9), each, 0).astype(np.uint32) for each in (a, x)]
        expected.append(x.astype(ml_dtypes.bfloat16))
    for column, want in zip(got.T, expected, strict=True):
        assert_bits(column.astype(f"u{want.dtype.itemsize}").view(want.dtype), want)

"""Vision-Q7 bundles: their operations against their definitions, and the vendor's own sort against NumPy."""

import json
import random
import re

import bundles
import gpsimd
import numpy as np
import pytest
from gpsimd import needs_compiler
from harness import CORPUS, members, opentrn
from workbench import assert_bits, normal

MASK = 0xFFFFFFFF
REGISTERS = range(4, 12)


def signed(value, bits=32):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


# Each takes its destination's old value, and then its other operands.
DEFINITIONS = {
    "add": lambda _, x, y: x + y,
    "addx2": lambda _, x, y: 2 * x + y,
    "addx4": lambda _, x, y: 4 * x + y,
    "addx8": lambda _, x, y: 8 * x + y,
    "sub": lambda _, x, y: x - y,
    "addi": lambda _, x, n: x + n,
    "addmi": lambda _, x, n: x + n,
    "and": lambda _, x, y: x & y,
    "xor": lambda _, x, y: x ^ y,
    "minu": lambda _, x, y: min(x, y),
    "max": lambda _, x, y: max(signed(x), signed(y)),
    "salt": lambda _, x, y: int(signed(x) < signed(y)),
    "muluh": lambda _, x, y: x * y >> 32,
    "mov": lambda _, x: x,
    "neg": lambda _, x: -x,
    "movi": lambda _, n: n,
    "movltz": lambda old, x, y: x if signed(y) < 0 else old,
    "const16": lambda old, n: old << 16 | n,
    "slli": lambda _, x, n: x << n,
    "srli": lambda _, x, n: x >> n,
    "srai": lambda _, x, n: signed(x) >> n,
    "sext": lambda _, x, n: signed(x, n + 1),
    "extui": lambda _, x, low, width: (x >> low) % (1 << width),
    "depbits": lambda old, x, low, width: old & ~((1 << width) - 1 << low) | x % (1 << width) << low,
}


def random_number(rng, kind, bits):
    value = rng.randrange(kind == "32-n", 1 << len(bits))
    if kind.startswith("signed"):
        return signed(value, len(bits)) * (256 if "*" in kind else 1)
    return 32 - value if kind == "32-n" else value + int(kind.partition("+")[2] or 0)


def random_bundle(rng, state):
    """Its format and text. Changes `state` as it would the registers."""
    name = rng.choice(["f0", "n1", "n2"])
    before = dict(state)
    parts = []
    for (_, operations), target in zip(bundles.slots(name), rng.sample(REGISTERS, 4), strict=False):
        known = [each for each in operations if each.removesuffix(".a") in DEFINITIONS]
        if not known:
            parts.append("nop")
            continue
        operation = rng.choice(known)
        texts, values = [f"a{target}"], []
        for kind, bits in operations[operation][1][1:]:
            number = rng.choice(REGISTERS) if kind == "a" else random_number(rng, kind, bits)
            values.append(before[number] if kind == "a" else number)
            texts.append(f"a{number}" if kind == "a" else str(number) if abs(number) < 256 else hex(number & MASK))
        state[target] = DEFINITIONS[operation.removesuffix(".a")](before[target], *values) & MASK
        parts.append(f"{operation} {', '.join(texts)}")
    return name, "; ".join(parts)


def work(folder, body, given, words):
    """Runs assembly that finds `given` at a2, and room for its result at a3."""
    head = ".begin no-transform\n.align 4\n.global work\n.type work, @function\nwork:\n"
    text = head + bundles.assembly(body) + "\nret\n.size work, . - work\n.end no-transform\n"
    library = gpsimd.build(folder, {"work.S": text, "operator.c": gpsimd.AS_OPERATOR}, "--cores", 1)
    return gpsimd.call(library, "work", [given], [np.zeros(words, np.uint32)], cores=1)[0]


@needs_compiler
def test_all_slots_read_before_any_writes_and_print_as_written(tmp_path):
    rng = random.Random(0)
    given = np.random.default_rng(0).integers(0, 2**32, (400, len(REGISTERS)), np.uint32)
    lines, texts, expected = [], [], []
    for row in given:
        state = dict(zip(REGISTERS, map(int, row), strict=True))
        name, text = random_bundle(rng, state)
        lines += [f"l32i a{each}, a2, {4 * n}" for n, each in enumerate(REGISTERS)] + [f"{name}{{{text}}}"]
        lines += [f"s32i a{each}, a3, {4 * n}" for n, each in enumerate(REGISTERS)]
        lines += ["addi a2, a2, 32", "addi a3, a3, 32"]
        texts.append(text)
        expected += state.values()
    assert work(tmp_path, "\n".join(lines), given, given.size).tolist() == expected
    assert re.findall(r"  \{ (.*) \}", opentrn("disasm", tmp_path / "library.elf").stdout) == texts


@needs_compiler
def test_the_first_slot_sees_old_registers_and_memory_and_ends_loops(tmp_path):
    body = """
        movi a4, 0
        n2{beqz.w15 a4, 11; movi a4, 7}
        movi a4, 9
        n2{s32i a4, a3, 0; movi a4, 1}
        n2{s32i a4, a3, 0; l32i a5, a3, 0}
        s32i a5, a3, 4

        ssai 2
        n2{ssl a4; srl a6, a5}
        s32i a6, a3, 8

        n2{loop.w15 a5, 16; movi a5, 0}
        n2{addi.a a4, a4, 1; add a5, a5, a4}
        s32i a5, a3, 12

        movi a4, 3
        addi a5, a5, 100
        f0{brdec.p a4, -3; add a5, a5, a4; nop; nop}
        s32i a5, a3, 16
    """
    assert work(tmp_path, body, np.uint32([0]), 5).tolist() == [1, 7, 1, 28, 28 + 300 + 6]


@needs_compiler
def test_scalar_floats_and_unaligned_vectors(tmp_path):
    given = np.arange(100, 140, dtype=np.uint32)
    given[:2] = np.float32(2.25).view(np.uint32), -(2**24 + 3) & MASK
    body = """
        n2{ivp_lsn_2x32_ip v1, a2, 4; const.s v2, 3}
        n2{ivp_lsn_2x32_ip v3, a2, 4; nop}
        n1{nop; nop; add.s v1, v1, v2}
        n0{nop; nop; nop; ficeil.s v2, v1}
        n0{nop; nop; nop; float.s v4, v3, 0}
        n0{nop; nop; nop; ufloat.s v5, v3, 2}
        n2{ivp_ssn_2x32_ip v1, a3, 4; wfr v1, a3}
        n2{ivp_ssn_2x32_ip v2, a3, 4; nop}
        n2{ivp_ssn_2x32_ip v4, a3, 4; nop}
        n0{nop; nop; nop; rfr a4, v5}
        s32i a4, a3, 0
        addi a3, a3, 4

        movi a4, 12
        n2{ivp_la_pp u0, a2; nop}
        n1{ivp_la2nx8_ip v0, u0, a2; nop; nop}
        n2{ivp_sa2nx8_ip v0, u1, a3; ivp_lav2nx8_xp v0, u0, a2, a4}
        n1{ivp_sav2nx8_xp v0, u1, a3, a4; nop; nop}
        n1{ivp_sapos_fp u1, a3; nop; nop}
    """
    got = work(tmp_path, body, given, 23)
    assert_bits(got[:4].view(np.float32), np.float32([2.75, 3, -(2**24 + 3), int(given[1]) / 4]))
    assert got[4:].tolist() == given[2:21].tolist()


@pytest.fixture(scope="module")
def vendors(tmp_path_factory):
    """The files of the vendor's sort library, one for each core."""
    neff = CORPUS / "1663a7a38ff4.neff"
    if not neff.exists():
        pytest.skip(f"there is no corpus in {CORPUS}")
    files = members(neff)
    folder = tmp_path_factory.mktemp("vendors")
    for core in range(8):
        (folder / f"{core}.so").write_bytes(files[f"sg00/libbuiltincustomop_cpu{core}.stripped.so"])
    return [folder / f"{core}.so" for core in range(8)]


def call(files, function, inputs, result, *options, status=0):
    path = gpsimd.program(files, function, inputs, [result])
    got, said = gpsimd.run(path, inputs, *options, status=status)
    return said if status else got[0]


def sort(files, function, x, descending=0, *options):
    indices = np.broadcast_to(np.arange(x.shape[1], dtype=np.int32), x.shape).copy()
    inputs = [x, indices, np.int32([descending]), np.int32([1])]
    return call(files, function, inputs, np.zeros((2, *x.shape), np.float32), *options)


def stably_sorted(x):
    order = np.lexsort([~np.signbit(x), x])
    return np.float32([np.take_along_axis(x, order, 1), order])


def sort_on_all_cores(files, x):
    pairs = sort(files, "partial_sort_multicore_compute", x)
    for runs in 8, 4, 2:
        pairs = call(files, "partial_merge_multicore_compute", [pairs, *np.int32([[runs], [0], [1]])], pairs)
    return pairs


@pytest.mark.parametrize("length", [5, 349, 20001])
def test_the_vendors_code_sorts_and_merges(vendors, length):
    x = np.round(normal(1, length) * 40)
    x[0, :4] = [np.inf, 0.0, -0.0, -np.inf]
    assert_bits(sort_on_all_cores(vendors, x), stably_sorted(x))


def test_the_vendors_code_sorts_rows_both_ways(vendors, tmp_path):
    x = normal(3, 127)
    report = tmp_path / "report.json"
    assert_bits(sort(vendors, "sort_singlecore_compute", x, 0, "--report", report), stably_sorted(x))
    assert_bits(sort(vendors, "sort_singlecore_compute", x, 1), stably_sorted(x)[..., ::-1])
    told = json.loads(report.read_text())
    assert told["gpsimd"]["instructions"] > 100_000 and told["gpsimd"]["substituted"] == told["fallbacks"] == []


@pytest.mark.parametrize("method", [0, 1])
def test_the_vendors_code_copies_through_windows_too(vendors, tmp_path, method):
    """A word of its data picks how it moves tensors: by `memcpy`, by vectors, or by DMA."""
    place = 0x7B3E0
    for file in vendors:
        data = bytearray(file.read_bytes())
        assert data[place] == 2
        data[place] = method
        (tmp_path / file.name).write_bytes(data)
    x = normal(1, 1003)
    assert_bits(sort_on_all_cores([tmp_path / file.name for file in vendors], x), stably_sorted(x))


def test_the_vendors_code_says_why_it_stops(vendors):
    x = normal(1, 8)
    assert re.search("aborted: .*ssert", call(vendors, "sort_singlecore_compute", [x], x, status=1))
    assert "no function of this name" in call(vendors, "absent", [x], x, status=1)


def test_the_vendors_library_decodes(vendors):
    listing = opentrn("disasm", vendors[0]).stdout
    assert float(re.search(r"([\d.]+)% unknown", listing)[1]) < 1
    # A sweep that had lost its footing, or a wrong field, would show jumps into the middle of instructions.
    starts = set(re.findall(r"^(\w{8})  ", listing, re.MULTILINE))
    targets = re.findall(r"  (?:\{ )?(?:j|call8|loop[\w.]*|b[\w.]+) [^\n;]*0x(\w{8})(?:;|$)", listing, re.MULTILINE)
    assert sum(target in starts for target in targets) > 0.99 * len(targets) > 15000

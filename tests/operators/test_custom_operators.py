"""Custom operators: the examples against NumPy, every way to stop, and admission."""

import json
import os
import re
import struct
import subprocess

import gpsimd
import numpy as np
import pytest
from gpsimd import needs_compiler
from harness import COMMAND, EXAMPLES, members, opentrn
from workbench import assert_bits, normal

pytestmark = needs_compiler
WORD = [np.zeros(1, np.uint32)]
MISCELLANY = r"""
#include <assert.h>
#include <opentrn.h>
#include <stdlib.h>
#define IN (*(uint32_t *)call->inputs[0].data)
#define OUT ((volatile uint32_t *)call->outputs[0].data)
#define ON_FIVE(name, body) OPENTRN_OPERATOR(name) { if (opentrn_core_id() == 5) { body; } }

static uint32_t deeper(volatile uint32_t *n) { volatile uint32_t next = *n + 1; return next ? deeper(&next) + *n : 0; }
ON_FIVE(load, OUT[0] = *(volatile uint32_t *)IN)
ON_FIVE(store, *(volatile uint32_t *)IN = 1)
ON_FIVE(jump, ((void (*)(void))IN)())
ON_FIVE(index, OUT[IN] = 1)
ON_FIVE(write_input, IN = 1)
ON_FIVE(divide, OUT[0] = 7 / IN)
ON_FIVE(recurse, OUT[0] = 0; OUT[0] = deeper(OUT))
ON_FIVE(spin, for (;;) {})
ON_FIVE(require, OPENTRN_REQUIRE(IN == 3))
ON_FIVE(assertion, assert(IN == 3))
ON_FIVE(bundle, __asm__ volatile(".byte 0x4f, 0x80, 0xa0, 0x80, 0, 0, 0, 0xff"))
ON_FIVE(select, __asm__ volatile(".byte 0x4f, 0x80, 0xa0, 0x80, 0, 0, 0, 0"))
ON_FIVE(host, __asm__ volatile(".byte 0x00, 0x50, 0x00"))
ON_FIVE(firmware, __asm__ volatile("wsr.ps a2"))
ON_FIVE(flood, for (int n = 0; n < 200000; n++) putchar('x'))

static uint32_t calls = 40;
OPENTRN_OPERATOR(identify) {
    OUT[opentrn_core_id()] = 100 * ++calls + opentrn_core_count();
    if (opentrn_core_id() % 4 == 0) printf("core %u has %.2f\033[2J\n", (unsigned)opentrn_core_id(), IN / 4.0);
}

/* Each core waits for the next one. */
OPENTRN_OPERATOR(relay) {
    uint32_t id = opentrn_core_id();
    while (id < 7 && OUT[id + 1] == UINT32_MAX) {}
    OUT[id] = id < 7 ? OUT[id + 1] + 1 : 1;
}

OPENTRN_OPERATOR(reverse) {
    const opentrn_tensor *in = call->inputs, *out = call->outputs;
    opentrn_range mine = opentrn_share(in->elements);
    for (uint32_t n = mine.begin; n < mine.end; n++)
        OPENTRN_AT(float, out, n) = OPENTRN_AT(float, in, in->elements - 1 - n);
}
"""


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    library = tmp_path_factory.mktemp("examples") / "examples.elf"
    done = opentrn(
        "custom-op", "build", *sorted(EXAMPLES.glob("operators/*.c")), "-o", library, "--", "-Wall", "-Wextra"
    )
    assert (done.stdout, done.stderr) == (f"{library}: histogram, nms on eight cores\n", "")
    return library


@pytest.fixture(scope="module")
def miscellany(tmp_path_factory):
    return gpsimd.build(tmp_path_factory.mktemp("miscellany"), {"miscellany.c": MISCELLANY})


@pytest.mark.parametrize("rows, n, bins", [(1, 1, 1), (5, 127, 7), (8, 4097, 129), (129, 5, 3), (1, 70000, 2)])
def test_histogram_matches_numpy(examples, rows, n, bins):
    values, edges = normal(rows, n), np.linspace(-2, 2, bins + 1, dtype=np.float32)
    values.flat[1:6] = [np.inf, -np.inf, 2, -2, edges[bins // 2]][: values.size - 1]
    [counts] = gpsimd.call(examples, "histogram", [values, edges], [np.zeros((rows, bins), np.int32)])
    np.testing.assert_array_equal(counts, [np.histogram(row, edges)[0] for row in values])


@pytest.mark.parametrize("classes, n, most", [(1, 1, 1), (8, 129, 20), (11, 60, 70)])
def test_non_maximum_suppression_matches_numpy(examples, classes, n, most):
    boxes, scores, threshold = gpsimd.nms_problem(classes, n)
    outputs = [np.zeros((classes, most), np.int32), np.zeros(classes, np.int32)]
    for options in [], ["--schedule-seed", 3]:
        got = gpsimd.call(examples, "nms", [boxes, scores, threshold], outputs, *options)
        np.testing.assert_equal(got, gpsimd.nms(boxes, scores, threshold, most))


def test_eight_cores_have_private_memory_and_print(miscellany, tmp_path):
    path = gpsimd.program(miscellany, "identify", WORD, [np.zeros(8, np.uint32)])
    path.write_text(re.sub(r"custom_call.*", r"\g<0>\g<0>", path.read_text(), flags=re.DOTALL))
    [got], said = gpsimd.run(path, [np.array([5], np.uint32)], "--report", tmp_path / "report.json")
    assert got.tolist() == [4108] * 8
    assert said == "".join(f"[gpsimd {core}] core {core} has 1.25\\u{{1b}}[2J\n" for core in (0, 4, 0, 4))
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["gpsimd"]["instructions"] > 1000 and report["gpsimd"]["substituted"] == report["fallbacks"] == []


def test_cores_take_turns_and_printing_is_limited(miscellany):
    assert gpsimd.call(miscellany, "relay", WORD, [np.zeros(8, np.uint32)])[0].tolist() == [8, 7, 6, 5, 4, 3, 2, 1]
    _, said = gpsimd.run(gpsimd.program(miscellany, "flood", WORD, WORD), WORD)
    assert said == f"[gpsimd 5] {'x' * (128 << 10)}\n[gpsimd 5] (cut after 128 KiB)\n"


def test_tensors_in_sbuf_span_partitions(miscellany):
    x = normal(37, 129)
    path = gpsimd.through_sbuf(miscellany, x)
    assert_bits(gpsimd.run(path, [x], "--schedule-seed", 1)[0][0], x[::-1, ::-1])
    path.write_text(path.read_text().replace(str(3 * 0x40000 + 0x100), str(0x2000000)))
    assert "GpSimd cannot reach PSUM" in gpsimd.run(path, [x], status=1)[1]


@pytest.mark.parametrize(
    "function, value, status, cause",
    [
        ("load", 0x82000010, 1, "address 0x82000010 is in PSUM"),
        ("store", 0x823FFFFC, 1, "is in PSUM"),
        ("load", 0, 1, "address 0x0 is not mapped"),
        ("store", 0xFFFFFFFC, 1, "is not mapped"),
        ("store", 0x84200000, 1, "is not mapped"),
        ("load", 0x80030000, 1, "is not mapped"),
        ("load", 0x84000002, 1, "is not aligned"),
        ("store", 0x84080000, 1, "which holds code"),
        ("jump", 0x84000000, 1, "holds no code"),
        ("jump", 0x1468, 1, "holds no code"),
        ("index", 1, 1, "byte 4 of output 0, which has 4 bytes"),
        ("index", 0xFFFFFFFF, 1, "byte -4 of output 0"),
        ("write_input", 0, 1, "a store to input 0, which is read-only"),
        ("divide", 0, 1, "division by zero"),
        ("recurse", 0, 1, "the stack of 512 KiB overflowed"),
        ("spin", 0, 1, "has not finished after 1000000 instructions"),
        ("require", 0, 1, r"aborted: miscellany.c:\d+: requires .* == 3\n.*<opentrn_operator_require\+"),
        ("assertion", 0, 1, 'aborted: assertion ".*== 3" failed'),
        ("bundle", 0, 3, r"a bundle \(format N0, 8 bytes\).*\n.*<opentrn_operator_bundle\+"),
        ("select", 0, 3, r"a vector operation that is not executed\n.*; ivp_dselnx16t v0, "),
        ("host", 0, 3, "a call to the host"),
        ("firmware", 0, 3, "belongs to the firmware.*\n.*wsr.ps a2"),
    ],
)
def test_a_stop_names_core_address_and_cause(miscellany, function, value, status, cause):
    path = gpsimd.program(miscellany, function, WORD, WORD)
    _, said = gpsimd.run(path, [np.array([value], np.uint32)], "--max-steps", 1_000_000, status=status)
    assert re.search(cause, said), said
    assert re.search(r"on GpSimd core 5 at 0x(84\w{6}|1468).*\n  at core 0, pool instruction 0: custom_call", said), (
        said
    )


def patched(library, folder, offset, value):
    data = bytearray(library.read_bytes())
    data[offset : offset + len(value)] = value
    (folder / "patched.elf").write_bytes(data)
    return folder / "patched.elf"


def test_admission_explains_a_refusal(miscellany, tmp_path):
    table = struct.unpack_from("<I", miscellany.read_bytes(), 52 + 32 + 4)[0]
    word = struct.Struct("<I").pack
    for offset, value, status, cause in [
        (0, b"MZ", 2, "not an ELF file"),
        (4, b"\2", 2, "not a 32-bit"),
        (5, b"\2", 2, "big-endian"),
        (6, b"\7", 2, "ELF version 7"),
        (16, b"\1", 2, "not linked"),
        (16, b"\3", 3, "needs relocating"),
        (18, b"\x3e", 2, "machine 62, not for Xtensa"),
        (24, word(4), 2, "entry point, 0x4, is not in its code"),
        (52 + 4, word(1 << 30), 2, "segment 0 passes the file's end"),
        (52 + 32 + 8, word(0x84080010), 2, "overlaps another"),
        (52 + 32 + 20, word(0xFFFFFF00), 2, "outside the core's memory, 0x84080000..0x84200000"),
        (table, word(3), 3, "version 3, and this opentrn reads 1 to 2"),
        (table + 4, word(3), 2, "for 3 cores"),
        (table + 8, word(0), 2, "is at 0x0, which is not in its code"),
    ]:
        path = gpsimd.program(patched(miscellany, tmp_path, offset, value), "load", WORD, WORD)
        assert cause in gpsimd.run(path, WORD, status=status)[1]
    for function, options, status, cause in [
        ("absent", {}, 2, 'no operator "absent", only '),
        ("load", {"cores": 1}, 2, "built for 8 cores and listed for 1"),
        ("load", {"cores": 4}, 2, "for 1 or 8 cores"),
        ("load", {"cpu_id": 2}, 2, "core 0 has 0 libraries"),
        ("load", {"ulib_to_ucode_version": "2.0.0.0"}, 3, 'version "2.0.0.0" of the firmware'),
        ("load", {"functions": []}, 1, "no GpSimd library of this program has function 0"),
    ]:
        assert cause in gpsimd.run(gpsimd.program(miscellany, function, WORD, WORD, **options), WORD, status=status)[1]


def test_a_damaged_library_never_crashes(miscellany, tmp_path):
    rng, original = np.random.default_rng(0), np.frombuffer(miscellany.read_bytes(), np.uint8)
    for attempt in range(24):
        data = original.copy()
        places = [slice(16, 116), slice(4096, 16384), slice(-400, None)][attempt % 3]
        data[places][rng.random(data[places].size) < 0.02] = rng.integers(256)
        (tmp_path / "damaged.elf").write_bytes(data[: None if attempt % 8 else rng.integers(data.size)])
        path = gpsimd.program(tmp_path / "damaged.elf", "identify", WORD, [np.zeros(8, np.uint32)])
        for command in ["run", path, "--random-inputs", "--max-steps", "100000"], ["disasm", tmp_path / "damaged.elf"]:
            done = subprocess.run([*COMMAND, *command], capture_output=True, timeout=60)
            assert done.returncode in (0, 1, 2, 3), done.stderr


def test_build_reports_what_went_wrong(tmp_path):
    (tmp_path / "-none.c").write_text("int x;")
    (tmp_path / "bad.c").write_text("#include <opentrn.h>\nOPENTRN_OPERATOR(f) { nonsense; }")
    for arguments, cause in [
        ([tmp_path / "-none.c"], "it has no operator"),
        ([tmp_path / "bad.c"], "bad.c:2:"),
        ([tmp_path / "absent.c"], "absent.c: No such file"),
        ([tmp_path / "bad.c", "--cores", 3], "1 or 8 cores, not 3"),
        ([tmp_path / "bad.c", "-o", tmp_path / "bad.c"], "input"),
    ]:
        assert cause in opentrn("custom-op", "build", *arguments, status=2).stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["-none.c", "bad.c"]
    settings = os.environ | {"OPENTRN_XTENSA_CC": str(tmp_path / "no-compiler")}
    done = subprocess.run([*COMMAND, "custom-op", "build", tmp_path / "bad.c"], env=settings, capture_output=True)
    assert done.returncode == 3 and b"gcc-xtensa-lx106" in done.stderr


def test_disasm_lists_the_library_in_a_neff_and_assembles_again(miscellany, tmp_path):
    opentrn("asm", gpsimd.program(miscellany, "relay", WORD, [np.zeros(8, np.uint32)]), "-o", tmp_path / "a.neff")
    opentrn("disasm", tmp_path / "a.neff", "-o", tmp_path / "text")
    [listing] = (tmp_path / "text").glob("*.s")
    assert listing.read_text() == opentrn("disasm", miscellany).stdout
    assert "{ bundle N0, 8 bytes: ldst, none, none, alu }" in listing.read_text()
    assert "#   opentrn_operator_relay:" in opentrn("disasm", tmp_path / "a.neff").stdout
    opentrn("asm", tmp_path / "text", "-o", tmp_path / "b.neff")
    assert members(tmp_path / "a.neff") == members(tmp_path / "b.neff")


def foreign_elf(folder):
    """One segment at a single core's address, as the vendor links it: `entry`, `retw.n`."""
    code = bytes.fromhex("364100 1df0")
    header = struct.pack("<4s3B9x2H5I6H", b"\x7fELF", 1, 1, 1, 2, 94, 1, 0x84000000, 52, 0, 0, 52, 32, 1, 40, 0, 0)
    segment = struct.pack("<8I", 1, 84, 0x84000000, 0x84000000, len(code), len(code), 7, 1)
    (folder / "foreign.elf").write_bytes(header + segment + code)
    return folder / "foreign.elf"


def test_a_library_of_no_known_kind_is_not_supported(tmp_path):
    path = gpsimd.program(foreign_elf(tmp_path), "sort_singlecore_compute", WORD, WORD, 1, is_builtin=True)
    assert "does not start as the vendor's do" in gpsimd.run(path, WORD, status=3)[1]

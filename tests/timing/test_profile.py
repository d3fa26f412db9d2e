"""The timing model, against the SDK's architecture guide and hardware traces, and the forms of its report."""

import json
import os
import random
import re
import shutil
import struct
import subprocess
from itertools import pairwise
from urllib.parse import unquote

import numpy as np
import opentrn as package
import pytest
from harness import CORPUS, EXAMPLES, opentrn

MATMUL = EXAMPLES / "matmul.tasm"
HEAD = "opentrn-asm 1\ntarget {target}\ninput x int32[128,16384]\noutput y int32[128,16384]\n"
ARRAY = "rows=128 columns=128 row_groups=15 column_groups=15"
COPY = "copy dst=sbuf(0,0x8000)[{0}] dst_type=f32 src=psum(0,0)[{0}] src_type=f32 partitions=128"


def profile(program, *options):
    return json.loads(opentrn("profile", program, "--json", *options).stdout)


def model_of(*lines, target="trn2"):
    return package.load((HEAD.format(target=target) + "\n".join(lines) + "\n").encode())


def timed(*lines, target="trn2"):
    return model_of(*lines, target=target).profile()


def each_more(repeat, count=100, **options):
    """The time that one more repetition takes, once all is under way."""
    return (timed(*repeat(2 * count), **options).total_ns - timed(*repeat(count), **options).total_ns) / count


def products(dtype, columns):
    parts = ["part=low", "part=high"] if dtype == "f32" else [""]
    whole = "part=whole" if dtype == "f32" else ""
    one = [
        line
        for part in parts
        for line in (
            f"load_weights src=sbuf(0,0x1000)[32:-1,4:-32] dtype={dtype} {part} {ARRAY}",
            f"matmul dst=psum(0,0)[{columns}] src=sbuf(0,0x4000)[{columns}] dtype={dtype} {whole} {ARRAY}",
        )
    ]
    return lambda count: ["engine pe", *one * count]


def loads(run, runs, partitions=128):
    block = f"copy from=x(0)[{run},{runs * partitions}:{run}] to=SB(0,0)[{run},{runs}:{2 * run},{partitions}:0x40000]"
    head = ["queue q", "block q 0 semaphore=s8", block, "engine sp"]
    return lambda count: [*head, *["trigger queue=q"] * count, f"nop wait=s8>={16 * count}"]


@pytest.mark.parametrize(("target", "ghz", "duty"), [("trn1", 2.8, 0.875), ("trn2", 2.4, 1), ("trn3", 2.4, 1)])
def test_matmuls_issue_as_the_guide_says(target, ghz, duty):
    """The duty is the limit in inf2's profiles, where 512 columns follow each other by 210 ns."""
    for dtype, columns, cycles in [("bf16", 512, 512 / duty), ("bf16", 5, 64), ("f32", 512, 4 * 512 / duty)]:
        assert each_more(products(dtype, columns), target=target) == pytest.approx(cycles / ghz, rel=0.04)


def test_the_array_of_trn2_starts_at_half_its_clock():
    assert each_more(products("bf16", 512), count=3) == pytest.approx(2 * 512 / 2.4, rel=0.04)


@pytest.mark.parametrize(("target", "rate"), [("trn1", 17), ("trn2", 23), ("trn3", 33)])
def test_dma_reaches_the_guides_rate_only_with_long_runs_on_many_partitions(target, rate):
    assert 128 * 8192 / each_more(loads(8192, 1), target=target) == pytest.approx(16 * rate, rel=0.12)
    assert 8192 / each_more(loads(8192, 1, partitions=1), target=target) == pytest.approx(rate, rel=0.12)
    assert 128 * 8192 / each_more(loads(16, 512), target=target) < 2 * rate


def test_small_transfers_of_two_queues_follow_each_other_as_in_traces():
    """In a trn2 trace, each of two busy queues ends a transfer of 256-byte runs about every 420 ns."""

    def both(count):
        queues = {"a": ("sp", 8), "b": ("pool", 9)}
        copy = "copy from=SB(0,0)[256,128:0x40000] to=y(0)[256,128:256]"
        head = [
            line
            for name, (_, n) in queues.items()
            for line in (f"queue {name}", f"block {name} 0 semaphore=s{n}", copy)
        ]
        return head + [
            line
            for name, (engine, _) in queues.items()
            for line in (f"engine {engine}", *[f"trigger queue={name}"] * count)
        ]

    assert each_more(both) == pytest.approx(420, rel=0.1)


def test_neighbouring_short_writes_to_hbm_are_slow():
    """The times are those of trn2 traces."""

    def writes(copy):
        return lambda count: ["queue q", "block q 0 semaphore=s8", copy, "engine sp", *["trigger queue=q"] * count]

    gather = writes("copy from=x(0)[2,128:18,128:4608] to=y(0)[2,128:2,128:256]")
    assert each_more(gather, count=5) == pytest.approx(109_000, rel=0.1)
    column = writes("copy from=SB(0,0)[2,128:0x40000] to=y(0)[2,128:2]")
    assert timed(*column(1)).total_ns == pytest.approx(11_800, rel=0.3)
    spread = writes("copy from=SB(0,0)[28,128:0x40000] to=y(0)[28,128:840]")
    assert timed(*spread(1)).total_ns == pytest.approx(1_400, rel=0.1)


def test_engines_overlap_unless_one_waits():
    alone = timed("engine dve", COPY.format(4096))
    both = timed("engine dve", COPY.format(4096), "engine act", COPY.format(4096))
    chained = timed("engine dve", COPY.format(4096) + " update=s4++", "engine act", COPY.format(4096) + " wait=s4>=1")
    assert alone["compute_span_ns"] == pytest.approx(4096 / 0.96, rel=0.05)
    assert both.total_ns == alone.total_ns and both["bound_by"] == "dve"
    assert chained.total_ns - alone.total_ns == pytest.approx(4096 / 1.2, rel=0.08)
    assert [cause["cause"] for cause in chained["critical_path"]] == ["dve", "act"]


def test_the_figures_of_a_product():
    report = profile(MATMUL)
    assert (report["profile_version"], report["time"], report["executed"]) == (1, "modelled", "nothing")
    assert (report["hbm_read_bytes"], report["hbm_written_bytes"]) == (2 * 256 * (128 + 512), 4 * 128 * 512)
    assert report["flops"] == 2 * 256 * 128 * 512 and report["instructions"] == 8
    # The operands are dead before the result arrives.
    assert report["sbuf_peak_bytes"] == 2 * 2 * (128 + 512)
    assert sum(cause["ns"] for cause in report["critical_path"]) == pytest.approx(report["total_ns"], abs=1)
    line = 1 + MATMUL.read_text().splitlines().index("  trigger queue=io block=0")
    assert report["costliest_sources"][0]["source"].endswith(f"matmul.tasm:{line}")
    text = opentrn("profile", MATMUL).stdout
    assert all(words in text for words in ("modelled", "bound by", "320 KiB read", "SBUF peak", f"tasm:{line}"))


def test_what_no_trace_covers_is_marked():
    program = ["engine dve", COPY.format(512)]
    assert timed(*program)["uncalibrated_share"] == 0 and "uncalibrated" not in str(timed(*program))
    for target in ("trn1", "trn3"):
        report = timed(*program, target=target)
        assert report["uncalibrated_share"] == 1 and "uncalibrated" in str(report)


def test_an_empty_program():
    report = timed()
    assert (report.total_ns, report["compute_span_ns"], report["critical_path"]) == (0, 0, []) and "0 ns" in str(report)


def loop(first):
    step = "alu op=subtract dtype=i32 dst=r1 src0=r1 source=immediate value=1"
    return ["engine dve", first, "label id=1", COPY.format(960), step, "branch test=gt dtype=i32 src0=r1 target=1"]


def test_loops_are_followed():
    def counted(count):
        return loop(f"move dst=[r1] values=[{count:#x}] count=1 dtype=u32 source=immediate")

    assert timed(*counted(3))["executed"] == "registers"
    assert each_more(counted) == each_more(lambda count: ["engine dve", *[COPY.format(960)] * count])
    model = model_of(*loop("load data=[1] dtype=i32 var=1 counts=[1,1]"))
    report = model.profile([np.full((128, 16384), 7, np.int32)])
    assert report["executed"] == "everything"
    assert {it["opcode"]: it["count"] for it in report["classes"]}["copy"] == 7


def test_a_skipped_transfer_moves_nothing():
    lines = [
        "engine pool",
        "load data=[1] dtype=i32 var=1 counts=[1,1]",
        "move dst=[r2] values=[0x800000] count=1 dtype=u32 source=immediate",
        "dma dst=var(SB,0) dst_run=4096 dst_loops=[128:0x40000] src=var(x,r1) src_run=4096 src_loops=[128:4096] "
        "src_bound=skip(r2) semaphore=8 increment=16",
        "nop wait=s8>=16",
    ]
    inside, outside = (model_of(*lines).profile([np.full((128, 16384), at, np.int32)]) for at in (0, 2**30))
    assert (inside["hbm_read_bytes"], outside["hbm_read_bytes"]) == (128 * 4096, 0)
    assert outside.total_ns < inside.total_ns - 1000


def test_barriers_and_cleared_semaphores():
    others = [line for engine in ("pe", "pool", "sp") for line in (f"engine {engine}", "engine_barrier")]
    lines = ["engine dve", COPY.format(4096), "engine_barrier", "engine act", "engine_barrier", COPY.format(4096)]
    assert timed(*others, *lines).total_ns > 4096 / 0.96 + 4096 / 1.2
    cleared = ["engine sp", "nop update=s20=7", "clear_semaphores mode=range first=20 last=21"]
    assert timed(*cleared, "nop wait=s20==0").total_ns > 0
    with pytest.raises(package.ProgramError, match=r"(?s)deadlock.*sp instruction 3.*s20 is 0"):
        timed(*cleared, "nop", "nop wait=s20>=1")
    assert profile(EXAMPLES / "two_cores.tasm")["cores"] == 2


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_keep_their_order(seed, tmp_path):
    rng, streams, edges = random.Random(seed), {"dve": [], "act": [], "pool": []}, []
    for _ in range(60):
        engine, other = rng.choice(list(streams)), rng.choice(list(streams))
        count = rng.randint(0, len(streams[other]))
        semaphores = [4 + list(streams).index(name) for name in (engine, other)]
        edges += [((other, count - 1), (engine, len(streams[engine])))] * (count > 0)
        copy = COPY.format(rng.choice([1, 5, 127, 129, 4097])).replace("psum", "sbuf")
        streams[engine].append(f"{copy} update=s{semaphores[0]}++ wait=s{semaphores[1]}>={count}")
    report = timed(*(line for engine, stream in streams.items() for line in (f"engine {engine}", *stream)))
    report.save_perfetto(tmp_path / "t.json")
    slices = [it for it in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if it["ph"] == "X"]
    at = {(it["args"]["engine"], it["args"]["index"]): it for it in slices if it["cat"] == "modelled"}
    assert len(at) == 60 and all(at[before]["ts"] + at[before]["dur"] <= at[after]["ts"] for before, after in edges)
    slices.sort(key=lambda it: (it["tid"], it["ts"]))
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(slices) if a["tid"] == b["tid"])
    assert sum(it["dur"] for it in slices if it["cat"] == "critical") == pytest.approx(report.total_ns / 1e3, abs=1e-3)


def test_source_lines_of_a_compiled_graph():
    report = package.compile(EXAMPLES / "transformer_block.hlo").profile()
    assert report["flops"] > 0 and len(report["costliest_sources"]) > 5
    assert profile(EXAMPLES / "transformer_block.hlo")["total_ns"] == report.total_ns


def test_our_own_trace_opens_and_says_that_it_is_modelled(tmp_path):
    for program in (MATMUL, EXAMPLES / "two_cores.tasm"):
        opentrn("profile", program, "--ntff", tmp_path / "x.ntff")
        report = profile(program, "--trace", tmp_path / "x.ntff")
        assert (report["trace"]["time"], report["trace"]["ntff_version"]) == ("modelled", 6)
        assert all(abs(it["trace_mean_ns"] - it["mean_ns"]) < 0.2 for it in report["classes"])
        assert report["trace"]["units"] == report["units"]


def field(number, value):
    """Protobuf, for a small number or for bytes."""

    def varint(n):
        return bytes([n & 127 | 128]) + varint(n >> 7) if n > 127 else bytes([n])

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


@pytest.mark.parametrize("version", [4, 5])
def test_a_trace_with_a_preamble_and_a_clock_of_its_own(version, tmp_path):
    (tmp_path / "p.tasm").write_text(HEAD.format(target="trn1") + f"engine dve\nlabel id=1\n{COPY.format(8)}\n")
    # The runtime has put two instructions first, at slot 0xfffff of its memory, and has taken the label out.
    stream = field(1, 3) + field(2, 0xFFFFF * 64) + field(3, b"".join(bytes([op]).ljust(64) for op in b"\xa2\xa0\x46"))
    patches = field(1, 3) + field(2, field(2, 2)) + field(2, field(1, 128) + field(2, 1) + field(3, 2))
    times = [(0x10, 0xFFFFF, 5), (0x11, 0xFFFFF, 6), (0x10, 1, 100), (0x11, 1, 225)]
    records = b"".join(struct.pack("<IIQ", kind << 24 | slot, 0, 10**12 + 1000 * ns) for kind, slot, ns in times)
    clock = field(3, field(1, 10**12) + field(2, 1) + field(3, 2))
    core = field(4, stream) + field(5, patches) + field(6, field(2, records)) + field(10, clock)
    root = field(4, field(4, field(1, core))) + field(5, 1) + field(9, b"inf2.xlarge")
    (tmp_path / "t.ntff").write_bytes(struct.pack("<BQ", version, len(root)).ljust(128, b"?") + root)
    trace = profile(tmp_path / "p.tasm", "--trace", tmp_path / "t.ntff")["trace"]
    assert (trace["time"], trace["instance_type"], trace["instructions"]) == ("measured", "inf2.xlarge", 1)
    assert trace["compute_span_ns"] == 250


def test_bad_traces_and_destinations(tmp_path):
    good, bad = tmp_path / "good.ntff", tmp_path / "bad.ntff"
    opentrn("profile", MATMUL, "--ntff", good)
    data = good.read_bytes()
    for content, status, words in [
        (b"", 2, "shorter than the header"),
        (data[:200], 2, "length in its header"),
        (data[:-16], 2, "past its own end"),
        (b"\x07" + data[1:], 3, "NTFF version 7"),
    ]:
        bad.write_bytes(content)
        assert re.search(f"bad.ntff: .*{words}", opentrn("profile", MATMUL, "--trace", bad, status=status).stderr)
    assert "another program" in opentrn("profile", EXAMPLES / "vector_add.tasm", "--trace", good, status=2).stderr
    opentrn("profile", MATMUL, "--trace", good, "--ntff", good, status=2)
    assert "different names" in opentrn("profile", MATMUL, "--html", bad, "--ntff", bad, status=2).stderr
    model, rng = package.load(MATMUL), random.Random(0)
    with pytest.raises(package.InputError):
        model.profile(trace=good).save_html(good)
    assert good.read_bytes() == data
    refused = 0
    for _ in range(400):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            damaged[rng.choice([rng.randrange(128, 300), rng.randrange(len(data))])] = rng.randrange(256)
        bad.write_bytes(damaged)
        try:
            assert "in the trace" in str(model.profile(trace=bad))
        except (package.InputError, package.UnsupportedError):
            refused += 1
    assert 0 < refused < 400


def test_hardware_traces():
    traces = sorted(CORPUS.glob("*.ntff")) or pytest.skip(f"there is no corpus in {CORPUS}")
    reports = [profile(trace.with_suffix(".neff"), "--trace", trace) for trace in traces]
    assert {report["trace"]["ntff_version"] for report in reports} == {4, 5, 6}
    for report in reports:
        timed_whole = [it for it in report["classes"] if it["error"] is not None and it["unit"] != "dma"]
        assert timed_whole and all(it["trace_count"] == it["count"] for it in timed_whole)
    errors = [abs(it["compute_span_ns"] / it["trace"]["compute_span_ns"] - 1) for it in reports]
    assert np.mean(errors) < 0.1


# Run in the page after its own script. It leaves what it found in the title.
PROBE = """<script>
const canvas = byId("timeline"), box = canvas.getBoundingClientRect(), seen = {};
const picture = () => canvas.toDataURL(), whole = picture();
const row = rows.find((each) => each.unit === "dma");
const pointer = { clientX: box.left + box.width * 0.4, clientY: box.top + row.top + 4 };
const pixel = canvas.getContext("2d").getImageData(box.width * 0.4, row.top + 4, 1, 1).data;
seen.painted = pixel[3] > 0 && pixel[0] > pixel[2];
canvas.dispatchEvent(new PointerEvent("pointermove", pointer));
seen.tip = byId("tip").textContent;
canvas.dispatchEvent(new WheelEvent("wheel", { ...pointer, deltaY: -400 }));
seen.zoomed = picture() !== whole && !byId("range").textContent.startsWith("0 ns");
byId("all").click();
seen.restored = picture() === whole;
Object.assign(seen, { name: byId("name").textContent, images: document.images.length, broken: "broken" in window });
seen.points = document.querySelectorAll("circle").length;
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""


def test_the_page_in_a_browser(tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    name = "</script><img src=x onerror=broken=1><!--<script>{data}&amp;"
    program, page = tmp_path / "<img src=y>.tasm", tmp_path / "page.html"
    program.write_text(MATMUL.read_text().replace("target trn2", f'target trn2\nname "{name}"'))
    opentrn("profile", program, "--ntff", tmp_path / "x.ntff")
    opentrn("profile", program, "--trace", tmp_path / "x.ntff", "--html", page)
    assert not re.search(r"https?://", page.read_text())
    page.write_text(page.read_text().replace("</body>", PROBE + "</body>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'browser'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    seen = json.loads(unquote(re.search("<title>(.*?)</title>", dom)[1]))
    tip = seen.pop("tip")
    assert "trigger queue=io" in tip and "<img src=y>.tasm" in tip
    expected = {"painted": True, "zoomed": True, "restored": True, "images": 0, "broken": False, "points": 2}
    assert seen == {**expected, "name": name}


MX = "count=2048 step=1 scales=sbuf(0,0x9000)"
SIDES = "dst=sbuf(0,0x8000)[2048] dst_type=bf16 src=sbuf(0,0x4000)[2048] src_type=bf16 partitions=128"


def test_a_microscaled_matmul_does_four_times_the_work_of_bf16_in_the_same_time():
    load = f"load_weights_mx src=sbuf(0,0x11fc) count=512 step=-1 scales=sbuf(0,0x207f) dtype=fp8_e4 {ARRAY}"
    product = f"matmul_mx dst=psum(0,0)[512] dst_type=f32 src=sbuf(0,0x4000) {MX} dtype=fp8_e4 {ARRAY}"
    microscaled = each_more(lambda count: ["engine pe", *[load, product] * count], target="trn3")
    assert microscaled == pytest.approx(each_more(products("bf16", 512), target="trn3"), rel=0.02)


@pytest.mark.parametrize(
    ("engine", "instruction", "cycles"),
    [
        ("dve", f"exponential {SIDES}", 512),
        ("dve", f"quantize_mx dst=sbuf(0,0x8000) {MX} dst_type=fp8_e4 {SIDES.split(' ', 2)[2]}", 512),
        ("pool", "top_k src=sbuf(0,0)[64] values=sbuf(0,256)[8] indices=sbuf(0,512)[8] n=1000 k=8 dtype=bf16", 4008),
    ],
)
def test_instructions_take_the_cycles_that_the_sdk_gives(engine, instruction, cycles):
    """`cumulative` takes an element a cycle."""
    plain = f"cumulative op=add dims=x {SIDES.replace('2048', str(cycles))}"
    times = [timed(f"engine {engine}", line, target="trn3").total_ns for line in (instruction, plain)]
    assert times[0] == pytest.approx(times[1], rel=0.02)


def test_a_transposing_transfer_counts_all_its_tiles():
    sides = "src=var(x,0) src_loops=[8:4096] dst=var(SB,0x4000) dst_loops=[8:32] src_type=u16 dst_type=u16"
    transposing = f"device_transpose_dma {sides} tile_row_step=256 tile_rows=16 tile_columns=128 semaphore=8"
    plain = (
        "dma src=var(x,0) src_run=256 src_loops=[128:256] dst=var(SB,0x4000) dst_run=32 dst_loops=[128:0x40000,8:32]"
    )
    lines = (transposing, f"{plain} semaphore=8 increment=16")
    times = [timed("engine sp", line, "nop wait=s8>=16").total_ns for line in lines]
    assert times[0] == pytest.approx(times[1], rel=0.02)

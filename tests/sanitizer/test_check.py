"""`opentrn check`: its messages, its JSON, and its switches in Python and libnrt."""

import json
import os
import re
import subprocess

import libnrt
import numpy as np
import opentrn as api
import pytest
from harness import COMMAND, EXAMPLES, ROOT, copying_program, opentrn, vendor_neffs

CASES = ROOT / "tests/sanitizer/programs"
PROGRAMS = sorted(CASES.glob("*.tasm"))
RACY = (CASES / "race_with_dma.tasm").read_text()


def check(text, inputs=None):
    return api.load(text.encode()).check(inputs)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_messages(program):
    """UPDATE_SNAPSHOTS=1 rewrites the expected texts."""
    done = subprocess.run([*COMMAND, "check", program.name], cwd=CASES, capture_output=True, text=True, timeout=60)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        program.with_suffix(".txt").write_text(done.stdout)
    assert done.stdout == program.with_suffix(".txt").read_text()

    report = json.loads(opentrn("check", program, "--json", status=done.returncode).stdout)
    kinds = [finding["kind"].replace("-", "_") for finding in report["findings"]]
    assert program.stem.startswith(kinds[0] if kinds else "clean")
    assert done.returncode == (report["errors"] > 0) == (not program.stem.startswith(("clean", "nan")))


@pytest.mark.parametrize("program", sorted(CASES.glob("race_*.tasm")), ids=lambda path: path.stem)
def test_races_do_not_depend_on_the_schedule(program):
    def races(*options):
        findings = json.loads(opentrn("check", program, "--json", *options, status=1).stdout)["findings"]
        return {(f["kind"], *sorted((s["core"], s["engine"], s["index"]) for s in f["sites"])) for f in findings}

    expected = races()
    for seed in range(4):
        # Where the clear does come late, the run shows the deadlock as well.
        assert races("--schedule-seed", seed) == expected or program.stem == "race_with_a_clear"


@pytest.mark.parametrize(
    "name", ["race_with_dma", "race_within_an_engine", "race_repeated", "race_on_a_shared_count", "race_within_a_queue"]
)
def test_the_suggested_wait_ends_the_race(name):
    lines = (CASES / f"{name}.tasm").read_text().splitlines()
    (finding,) = check("\n".join(lines))
    fix = finding["fixes"][0 if name != "race_repeated" else -1]
    first, second = (finding["sites"][fix[which]]["line"] - 1 for which in ("first", "second"))
    lines[first] += f" update={fix['update']}" * bool(fix["update"])
    lines[second] = f"nop wait={fix['wait']}\n{lines[second]}"
    assert check("\n".join(lines)) == []


@pytest.mark.parametrize(("between", "is_race"), [(0, True), (6, True), (7, False)])
@pytest.mark.parametrize("hazard", [(0x4800, 0x5000), (0x5000, 0x4000), (0x4000, 0x6000)], ids=["waw", "war", "raw"])
def test_an_engine_overlaps_eight_instructions(hazard, between, is_race):
    copy = "copy dst=sbuf(0,{})[8] dst_type=f32 src=sbuf(0,{})[8] src_type=f32 partitions=128".format
    fills = [f"memset dst=sbuf(0,{0x7000 + 4 * n})[1] dtype=f32 partitions=1" for n in range(between)]
    first = {0x4800: copy(0x4800, 0x4000), 0x5000: copy(0x4800, 0x5000), 0x4000: copy(0x6000, 0x4800)}[hazard[0]]
    lines = ["opentrn-asm 1", "target trn2", "engine dve", first, *fills, "nop", copy(*hazard)]
    assert [finding["kind"] for finding in check("\n".join(lines))] == ["race"] * is_race
    assert check("\n".join(lines).replace("nop", "drain")) == []


def test_a_signal_on_reading_covers_no_write():
    early = RACY.replace("engine dve", "engine dve\nnop wait=s8>=16").replace("s3++", "increment_on_read(s3,0)")
    assert check(RACY.replace("update=s3++", "wait=s8>=16 update=s3++")) == []
    assert [finding["kind"] for finding in check(early)] == ["race"]


def test_a_loop_hands_a_tile_back_and_forth():
    def engine(name, work, wait, take, give):
        return f"""engine {name}
            move dst=[r1] values=[0x5] count=1 dtype=i32 source=immediate
            label id=1
            nop wait={wait} update={take}
            memset dst=sbuf(0,0x4000)[8] dtype=f32 partitions=128 value={work}.0 update={give}
            alu op=subtract dtype=i32 dst=r1 src0=r1 source=immediate value=1
            branch test=gt dtype=i32 src0=r1 target=1
        """

    start = "opentrn-asm 1\ntarget trn2\nengine sp\nnop update=s3++\n"
    both = engine("dve", 1, "s3>=1", "s3--", "s4++") + engine("pool", 2, "s4>=1", "s4--", "s3++")
    assert check(start + both) == []
    assert {finding["kind"] for finding in check(start + both.replace("update=s3--", ""))} == {"race"}


def test_findings_name_the_hlo_operation_and_its_source():
    (finding,) = json.loads(opentrn("check", CASES / "nan_from_hlo.hlo", "--json").stdout)["findings"]
    assert (finding["kind"], finding["severity"]) == ("nan", "warning")
    assert [(s["file"], s["line"], s["operation"]) for s in finding["sites"]] == [("model.py", 8, "root")]


def test_a_nan_that_was_given_is_nobodys_fault(tmp_path):
    given = np.array([1, np.nan, np.inf], np.float32)
    assert api.load(copying_program(tmp_path, np.float32, [3])).check([given]) == []
    model, infinite = api.load(EXAMPLES / "vector_add.tasm"), np.full((128, 512), np.inf, np.float32)
    assert model.check([infinite, infinite]) == []
    assert "a NaN arises here" in str(model.check([infinite, -infinite]))


def test_an_output_that_aliases_an_input_need_not_be_written():
    program = "opentrn-asm 1\ntarget trn2\ninput x float32[4]\noutput empty float32[0]\noutput y float32[4]"
    assert check(program + " alias=x") == []
    assert [finding["message"] for finding in check(program)] == ['output "y" is never written']


def test_an_endless_loop_stops_at_the_limit(tmp_path):
    (tmp_path / "loop.tasm").write_text(
        "opentrn-asm 1\ntarget trn2\nengine sp\nlabel id=1\nbranch test=always target=1"
    )
    report = json.loads(opentrn("check", tmp_path / "loop.tasm", "--json", "--max-steps", 1000, status=1).stdout)
    assert ([finding["kind"] for finding in report["findings"]], report["finished"]) == (["deadlock"], False)


def test_the_python_switch():
    model, x = api.load(RACY.encode()), np.ones((128, 8), np.float32)
    model.run([x])
    with pytest.raises(api.ProgramError, match=r"error\[race\]"):
        model.run([x], check=True)
    with pytest.warns(RuntimeWarning, match=r"warning\[nan\]"):
        assert np.isnan(api.load(CASES / "nan.tasm").run([x], check=True)["y"][0, 1])
    findings = model.check({"x": x})
    assert (len(findings.errors), findings.warnings, str(findings)[:11]) == (1, [], "error[race]")


DOUBLING = """opentrn-asm 1
target trn2
input  x float32[128,8]
output y float32[128,8] alias=x
queue io
block io 0 semaphore=s8
  copy from=y(0)[32,128:32] to=SB(0,0)[32,128:0x40000]
block io 1 semaphore=s9
  copy from=SB(0,32)[32,128:0x40000] to=y(0)[32,128:32]
engine sp
  trigger queue=io block=0
  trigger queue=io block=1 wait=s3>=1
  nop wait=s9>=16
engine dve
  tensor_scalar op0=multiply scalar0=2.0 dst=sbuf(0,32)[8] src=sbuf(0,0)[8] dst_type=f32 src_type=f32 \
    partitions=128 wait=s8>=16 update=s3++
"""


def test_a_program_that_has_passed_is_still_checked_for_what_can_change():
    model, x = api.load(DOUBLING.encode()), np.ones((128, 8), np.float32)
    for _ in range(4):
        findings = model.check([x])
        assert findings == [] and findings.for_all_inputs
    x[5, 3] = 3e38
    assert str(model.check([x])) == str(check(DOUBLING, [x])) and "warning[nan]" in str(model.check([x]))
    with pytest.raises(api.ProgramError, match=r"error\[deadlock\]"):
        model.run([x], check=True, max_steps=2)
    # Tracing the infinity takes a second run, which must not double the tensor again.
    with pytest.warns(RuntimeWarning, match=r"warning\[nan\]"):
        model.run([x], out={"y": x}, check=True)
    assert np.unique(x).tolist() == [2, np.inf]


def test_a_pass_says_nothing_of_other_addresses():
    model = api.load(b"""opentrn-asm 1
    target trn2
    input at uint32[1]
    output y float32[8]
    variable s tmp-buf size=64
    queue io
    block io 0 semaphore=s8
      copy from=SB(0,0)[32] to=s(0)[32]
    engine sp
      trigger queue=io block=0 wait=s3>=1
    engine pool
      memset dst=sbuf(0,0)[8] dtype=f32 value=0 partitions=1 update=s3++
      load data=[2] var=1 dtype=u32 counts=[1,1] steps=[1,1]
      dma dst=var(y,0) dst_run=32 dst_loops=[1] dst_type=u8 src=var(s,r2) src_run=32 src_loops=[1] src_type=u8 \
        semaphore=10 increment=16 wait=s8>=16
      nop wait=s10>=16""")
    for at, kinds in [*[(0, [])] * 4, (4, ["uninitialized"]), (36, ["out-of-bounds"]), (0, [])]:
        assert [finding["kind"] for finding in model.check([np.array([at], np.uint32)])] == kinds


def test_the_environment_switch(monkeypatch, capfd):
    opentrn("run", CASES / "race_with_dma.tasm", "--random-inputs")
    racy = re.sub(r"(?s)(engine dve.*?) wait=\S+", r"\1", libnrt.ADD)
    assert racy != libnrt.ADD
    with libnrt.session(OPENTRN_CHECK=1):
        assert "error[race]" in opentrn("run", CASES / "race_with_dma.tasm", "--random-inputs", status=1).stderr
        assert "warning[nan]" in opentrn("run", CASES / "nan.tasm", "--random-inputs").stderr
        libnrt.ok(libnrt.nrt.execute(*libnrt.adder()[0]))
        assert libnrt.nrt.execute(*libnrt.adder(racy)[0]) != 0
    assert "error[race]" in capfd.readouterr().err


def test_small_vendor_programs_have_no_race():
    small = [neff for neff in vendor_neffs() if neff.stat().st_size < 40_000][::4]
    assert small
    for neff in small:
        model = api.load(neff)
        if sum(np.prod(spec.shape) for spec in model.inputs) < 1 << 22:
            assert [f["message"] for f in model.check() if f["kind"] in ("race", "deadlock")] == [], neff

"""`opentrn debug`, driven by scripts."""

import os
import pty
import subprocess

import ml_dtypes
import numpy as np
import pytest
from harness import COMMAND, EXAMPLES, ROOT, opentrn

CASES = ROOT / "tests/sanitizer/programs"
ADD = EXAMPLES / "vector_add.tasm"


def debug(program, *commands, status=0, inputs=()):
    return opentrn(
        "debug", program, *inputs, *(word for command in commands for word in ("-x", command)), status=status
    )


def answers(*arguments, **options):
    """What each command printed."""
    return [part.split("\n", 1)[1] for part in debug(*arguments, **options).stdout.split("(opentrn) ")[1:]]


def test_a_whole_session():
    command = [*COMMAND, "debug", "vector_add.tasm", "--script", CASES / "session.script"]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=60, check=True)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (CASES / "session.txt").write_text(done.stdout)
    assert done.stdout == (CASES / "session.txt").read_text()


def test_saved_tiles_hold_what_numpy_computes(tmp_path):
    a, b = np.random.default_rng(0).standard_normal((2, 128, 512), np.float32)
    np.savez(tmp_path / "in.npz", a=a, b=b)
    tiles = {
        "sbuf(0,0x5000)[512]": a + b,
        "sbuf(32, 0x4010)[3:-1, 2:100] u32 partitions=5": a.view("u4")[32:37][:, [[4, 3, 2], [104, 103, 102]]],
        "sbuf(127,0x4800)[6] bf16": b[127:, :3].view(ml_dtypes.bfloat16),
        "sum": a + b,
        "a(2048)[4] int16": a[1, :2].view("i2"),
    }
    commands = [f'save "{tmp_path}/tile {n}.npy" {tile}' for n, tile in enumerate(tiles)]
    debug(ADD, "continue", *commands, inputs=["-i", tmp_path / "in.npz"])
    for n, expected in enumerate(tiles.values()):
        np.testing.assert_array_equal(np.load(tmp_path / f"tile {n}.npy").view(expected.dtype), expected)


def test_a_breakpoint_stops_before_and_a_watch_after():
    tile = "print sbuf(0,0x5000)[1] u8 partitions=1"
    _, _, stop, before, watch, _ = answers(ADD, "break dve:0", "watch sbuf(127,0x57ff) u8", "c", tile, "c", "c")
    assert stop.startswith("breakpoint 1: dve:0") and before.endswith("p0: 255\n")
    assert watch.startswith("breakpoint 2: written by dve:0")
    assert answers(ADD, "watch sbuf(0,0x5800)", "c")[1] == "the program has finished\n"


def test_a_breakpoint_in_a_loop_stops_each_time(tmp_path):
    (tmp_path / "loop.tasm").write_text(
        """opentrn-asm 1
        target trn2
        engine dve
        move dst=[r1] values=[0x3] count=1 dtype=i32 source=immediate
        label id=1
        alu op=subtract dtype=i32 dst=r1 src0=r1 source=immediate value=1 update=s3++
        branch test=gt dtype=i32 src0=r1 target=1"""
    )
    shown = answers(tmp_path / "loop.tasm", "break loop.tasm:6", *["c", "registers dve"] * 4)
    assert shown[2::2] == ["r1=3\n", "r1=2\n", "r1=1\n", "all are 0\n"]
    assert answers(tmp_path / "loop.tasm", "watch s3>=2", "c", "registers dve")[2] == "r1=1\n"


def test_source_lines_and_operations_of_hlo():
    for where in "model.py:8", ":8", "root":
        assert "# model.py:8, HLO root" in answers(CASES / "nan_from_hlo.hlo", f"break {where}", "c")[1]


def test_each_core_has_its_own_engines_and_memory():
    shown = answers(EXAMPLES / "two_cores.tasm", "step 1.sp", "semaphores", "core 1", "semaphores", "step sp 5")
    assert (shown[1], shown[3]) == ("all are 0\n", "s8=16\n")
    assert "1.sp:1" in shown[4] and "waits for s3>=1, and s3 is 0" in shown[4]


def test_a_stopped_program_can_be_examined():
    stuck, semaphores = answers(CASES / "deadlock_count.tasm", "c", "semaphores", status=1)
    assert stuck.startswith("deadlock") and "waits for s8>=32, and s8 is 16" in stuck and semaphores == "s8=16\n"
    failed, registers = answers(CASES / "out_of_bounds_address.tasm", "c", "registers pool", status=1)
    assert "out of bounds" in failed and registers == "r1=48\n"
    debug(CASES / "deadlock_count.tasm", "step sp 9")


def test_on_a_terminal_a_wrong_command_is_forgiven():
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"stop\nstep sp\nsemaphores\nquit\n")
    done = subprocess.run([*COMMAND, "debug", ADD], stdin=terminal, capture_output=True, text=True, timeout=60)
    os.close(keyboard), os.close(terminal)
    assert done.returncode == 0 and "is not a command" in done.stderr and "(opentrn) s8=16\n" in done.stdout


def test_scripts_as_editors_save_them(tmp_path):
    text = "step sp\r\n# a comment\r\n\r\nSEMAPHORES\r\n"
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / "script").write_bytes(text.encode(encoding))
        assert opentrn("debug", ADD, "--script", tmp_path / "script").stdout.endswith("s8=16\n")
    piped = subprocess.run([*COMMAND, "debug", ADD], input=text.encode("utf-8-sig"), capture_output=True, timeout=60)
    assert piped.stdout.endswith(b"s8=16\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("frobnicate", "is not a command"),
        ("break dve:1", "dve has 1 instructions"),
        ("break other.py:3", "no instruction comes from"),
        ("step 1.dve", "is not an engine"),
        ("print sbuf(0,0x38000)", "are outside"),
        ("print sbuf(0,0)[2:-1]", "are outside"),
        ("print psum(120,0) partitions=9", "not within 0..128"),
        ("print sbuf(0,0)[99999999:0,99999999:0]", "at most"),
        ("print a(262144)[1]", "are outside"),
        ("print a f128", "is not a type"),
        ("core 1", "the cores are"),
        ("save tile.txt a", "end the name in .npy"),
    ],
)
def test_a_wrong_command_ends_a_script(command, cause):
    done = debug(ADD, command, "continue", status=2)
    assert cause in done.stderr and "continue" not in done.stdout


def test_an_input_is_never_overwritten(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.ones((128, 512), np.float32))
    debug(ADD, f"save {tmp_path}/a.npy sum", inputs=["-i", tmp_path], status=2)
    assert np.load(tmp_path / "a.npy").all()

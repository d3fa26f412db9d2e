"""A full disk or a signal leaves every file as it was, and no lock held."""

import os
import pty
import re
import resource
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from harness import COMMAND, EXAMPLES, copying_program, opentrn
from libnrt import ENDLESS

ADD = EXAMPLES / "vector_add.tasm"
RUN = ["run", ADD, "--random-inputs"]
STOPS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
CLAIM = "import ctypes, sys; print(ctypes.CDLL('libnrt.so.1').nrt_init(1, 0, 0), flush=True); sys.stdin.read()"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with the results of an earlier day."""
    monkeypatch.chdir(tmp_path)
    copying_program(tmp_path, np.float32, [4])
    (tmp_path / "old").mkdir()
    for name in "old.npz", "old.neff", "old.html", "old/c.npy", "old/program.tasm":
        (tmp_path / name).write_text("earlier")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def with_room_for(size, *command):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    return subprocess.run(command, preexec_fn=limit, input="", capture_output=True, text=True, timeout=60, check=False)


def start(*command, ignoring=(), **streams):
    def handle():
        for number in STOPS:
            signal.signal(number, signal.SIG_IGN if number in ignoring else signal.SIG_DFL)

    return subprocess.Popen(command, preexec_fn=handle, **streams)  # noqa: PLW1509


def until_it_writes(process, folder):
    deadline = time.monotonic() + 60
    while not any(folder.rglob(".opentrn-*")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    "arguments",
    [
        *([*RUN, "-o", name] for name in ("old.npz", "new.safetensors", "new.npy", "new", "old")),
        # The outputs fit, and the report does not.
        ["run", "copy.tasm", "--random-inputs", "-o", "new.npy", "--report", "report.json"],
        ["run", "copy.tasm", "--random-inputs", "--ranks", "2", "-o", "new{rank}", "--report", "report.json"],
        ["compile", EXAMPLES / "transformer_block.hlo", "-o", "old.neff"],
        ["asm", ADD, "-o", "old.neff"],
        *(["disasm", ADD, "-o", name] for name in ("new", "old")),
        *(["profile", ADD, flag, "old.html"] for flag in ("--html", "--perfetto", "--ntff")),
        ["debug", ADD, "-x", "save old/c.npy sbuf(0,0)[512] f32"],
    ],
)
def test_a_full_disk(folder, arguments):
    before = contents(folder)
    done = with_room_for(200, *COMMAND, *arguments)
    assert done.returncode == 2 and re.fullmatch(r"error: .*: cannot write: File too large.*\n", done.stderr)
    assert contents(folder) == before


@pytest.mark.parametrize("number", STOPS)
@pytest.mark.parametrize(
    "arguments",
    [
        *([*RUN, "-o", name, "--report"] for name in ("old.npz", "new", "old")),
        ["profile", ADD, "--html", "old.html", "--ntff", "new.ntff", "--perfetto"],
    ],
)
def test_a_signal(folder, arguments, number):
    """The last file is a pipe that nobody reads, which holds the command in the middle of its writing."""
    before = contents(folder)
    process = start(*COMMAND, *arguments, "pipe")
    until_it_writes(process, folder)
    process.send_signal(number)
    assert process.wait(60) == -number and contents(folder) == before


def test_a_signal_that_was_ignored_stays_so(folder):
    process = start(*COMMAND, *RUN, "-o", "new.npy", "--report", "pipe", ignoring=[signal.SIGHUP])
    until_it_writes(process, folder)
    process.send_signal(signal.SIGHUP)
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert process.wait(60) == 0 and np.load("new.npy").shape == (128, 512)
    os.close(pipe)


def test_a_signal_while_an_operator_is_built(folder, monkeypatch):
    (folder / "cc").write_text("#!/bin/sh\nkill $PPID\nwhile echo; do sleep 0.1; done\n")
    (folder / "cc").chmod(0o755)
    monkeypatch.setenv("OPENTRN_XTENSA_CC", "./cc")
    monkeypatch.setenv("TMPDIR", str(folder))
    before = contents(folder)
    opentrn("custom-op", "build", EXAMPLES / "operators/nms.c", "-o", "new.elf", status=-signal.SIGTERM)
    assert contents(folder) == before


@pytest.mark.parametrize(("handler", "status"), [("SIG_IGN", 0), ("SIG_DFL", -signal.SIGXFSZ)])
def test_the_cache_on_a_full_disk_and_when_python_is_killed_as_it_writes(tmp_path, monkeypatch, handler, status):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path))
    code = (
        f"from signal import *; from opentrn import _cache; signal(SIGXFSZ, {handler}); _cache.store('f', bytes(999))"
    )
    assert with_room_for(200, sys.executable, "-Bc", code).returncode == status
    assert list(tmp_path.rglob("*")) == [tmp_path / "neff-1"]


@pytest.mark.parametrize("number", STOPS)
def test_no_core_stays_locked(tmp_path, monkeypatch, number):
    monkeypatch.setenv("OPENTRN_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("OPENTRN_MACHINE", "m")
    claim = [sys.executable, "-Sc", CLAIM]
    with start(*claim, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as holder:
        assert holder.stdout.readline() == b"0\n"
        assert with_room_for(1 << 20, *claim).stdout == "4\n"
        holder.send_signal(number)
        holder.wait(60)
    assert "File too large" in with_room_for(200, *claim).stderr and not list(tmp_path.glob("*.process"))
    assert with_room_for(1 << 20, *claim).stdout == "0\n"


def test_a_long_run_shows_its_progress_on_a_terminal_until_ctrl_c(folder):
    (folder / "endless.tasm").write_text(ENDLESS)
    before, (screen, terminal), shown = contents(folder), pty.openpty(), b""
    arguments = ["run", "endless.tasm", "--random-inputs", "-o", "new.npz", "--max-steps", str(2**60)]
    process = start(*COMMAND, *arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    while b" left" not in shown and select.select([screen], [], [], 60)[0]:
        shown += os.read(screen, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT and contents(folder) == before
    os.close(screen), os.close(terminal)
    assert "█" in shown.decode(errors="replace") and b"% " in shown

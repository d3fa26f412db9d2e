"""A TCP job and the compile cache are their user's alone. Every listener here is the test's own, on loopback."""

import hmac
import os
import signal
import socket
import stat
import struct

import opentrn
import pytest
from harness import EXAMPLES
from opentrn import _cache
from rank_programs import EXAMPLE, SPIN, SUM, programs, wait_for_thread
from ranks import ended, free_address, start_tcp

RUN = [EXAMPLE, "--random-inputs"]
GREETING = b"opentrn ranks 2\n"


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.delenv("OPENTRN_JOB_TOKEN", raising=False)
    return tmp_path / "state"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_job_lets_in_only_those_who_can_read_its_users_key(tmp_path, state):
    root = free_address()
    first = start_tcp(root, 0, 2, *RUN)
    # Another user has a folder of their own, and so another key.
    assert "another job or user" in ended(start_tcp(root, 1, 2, *RUN, OPENTRN_STATE_DIR=str(tmp_path / "other")), 2)
    ended(start_tcp(root, 1, 2, *RUN), 0)
    ended(first, 0)
    (key,) = state.glob("job-key-*")
    assert (mode(state), mode(key)) == (0o700, 0o600)
    key.chmod(0o644)
    assert "only you can read" in ended(start_tcp(root, 0, 2, *RUN), 2)


@pytest.mark.parametrize("answer", ["right", "wrong key", "the caller's own"])
def test_a_listener_must_prove_itself(answer):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        caller = start_tcp(f"127.0.0.1:{server.getsockname()[1]}", 1, 2, *RUN, OPENTRN_JOB_TOKEN="ours")
        with server.accept()[0] as link:
            nonce = os.urandom(16)
            link.sendall(GREETING + nonce)
            said = link.recv(72, socket.MSG_WAITALL)
            transcript, proof = nonce + said[16:40], said[40:]
            assert said[32:40] == struct.pack("<II", 1, 2)
            assert proof == hmac.digest(b"ours", b"caller" + transcript, "sha256")
            ours = hmac.digest(b"ours" if answer == "right" else b"theirs", b"listener" + transcript, "sha256")
            link.sendall((proof if answer == "the caller's own" else ours) + bytes(2))
            try:
                is_trusted = bool(link.recv(1))
            except ConnectionResetError:
                is_trusted = False
    assert is_trusted == (answer == "right")
    assert ("gone away" if is_trusted else "another job or user") in ended(caller, 1 if is_trusted else 2)


def test_a_stopped_rank_0_is_named_by_all(tmp_path):
    """Ranks 1 and 3 wait for rank 2, which spins; but nothing that it sent could reach them."""
    root, path = free_address(), programs(tmp_path, SPIN, SUM, SPIN, SUM)
    processes = [start_tcp(root, rank, 4, path, "--timeout", 4, "--max-steps", 2**60) for rank in range(4)]
    try:
        for process in processes:
            wait_for_thread(process, "opentrn-tcp")
        processes[0].send_signal(signal.SIGSTOP)
        for rank in (1, 3):
            assert "rank 0, which relays every message, has stalled" in ended(processes[rank], 1)
    finally:
        for rank in (0, 2):
            processes[rank].kill()
            processes[rank].communicate()


def test_a_rank_0_that_never_answers_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        root = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"rank 0 at {root} did not answer" in ended(start_tcp(root, 1, 2, *RUN, "--timeout", 0.2), 1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path / "cache"))
    before = os.umask(0)
    _cache.store("k", opentrn.compile(EXAMPLES / "transformer_block.hlo").neff)
    _cache.store_bytes("k", b"a warning")
    os.umask(before)
    return tmp_path / "cache/neff-1"


def test_the_cache_is_private_whatever_the_umask_and_an_open_one_is_closed(cache):
    assert [mode(path) for path in (cache.parent, cache, *cache.iterdir())] == [0o700, 0o700, 0o600, 0o600]
    cache.chmod(0o755)
    assert _cache.find("k") and mode(cache) == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_cache_is_neither_read_nor_written(cache):
    os.chown(cache / "k.bytes", 1, 1)
    assert _cache.find_bytes("k") is None and _cache.find("k")
    os.chown(cache, 1, 1)
    _cache.store("new", b"constants")
    assert _cache.find("k") is None and {path.stem for path in cache.iterdir()} == {"k"}

"""Instance types, who owns the cores, and `ls` and `top`."""

import json
import os
import signal
import subprocess
import sys
from ctypes import byref, c_uint32, c_void_p

import numpy as np
import pytest
from harness import EXAMPLES, opentrn
from libnrt import ADD, DEVICE, ENDLESS, HOST, adder, assemble, free, load, memory, nrt, ok, result, session, tensor

GIB = 1 << 30
HOLDER = """
import ctypes, os, sys
print(ctypes.CDLL("libnrt.so.1").nrt_init(1, 0, 0), flush=True)
if sys.stdin.readline() and os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def start():
    """Starts a process that calls nrt_init, prints the status, and waits."""
    started = []

    def launch(**settings):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-Sc", HOLDER], env=os.environ | settings, **pipes))
        return started[-1]

    yield launch
    for process in started:
        process.communicate()


def listed():
    return json.loads(opentrn("ls", "--json").stdout)


def owners():
    return {each["pid"]: [core["core"] for core in each["cores"]] for each in listed()["processes"]}


@pytest.mark.parametrize(
    ("settings", "total", "visible", "limit", "codes"),
    [
        ({}, 64, 64, 24, (5, 7)),
        ({"NEURON_LOGICAL_NC_CONFIG": "1", "NEURON_RT_NUM_CORES": "3"}, 128, 3, 24, (5, 7)),
        ({"OPENTRN_INSTANCE": "trn1.2xlarge", "NEURON_RT_NUM_CORES": "0"}, 2, 2, 16, (2, 1)),
        ({"OPENTRN_INSTANCE": "TRN1", "NEURON_RT_VISIBLE_CORES": "4-6", "NEURON_RT_NUM_CORES": "1"}, 32, 3, 16, (2, 6)),
        ({"NEURON_RT_FAKE_INSTANCE_TYPE": "inf2.24xlarge", "NEURON_RT_VISIBLE_CORES": " 1, 2\r"}, 12, 2, 16, (4, 5)),
        ({"OPENTRN_INSTANCE": "trn3.3xlarge"}, 4, 4, 36, (14, 8)),
    ],
)
def test_instances(monkeypatch, settings, total, visible, limit, codes):
    def facts():
        info = np.zeros(8, np.uint32)
        ok(nrt.get_instance_info(info, info.nbytes))
        return [result(f, kind=c_uint32) for f in (nrt.get_total_nc_count, nrt.get_visible_vnc_count)], tuple(info[:2])

    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert facts() == ([total, visible], codes)
    assert sum(len(device["cores"]) for device in listed()["devices"]) == total
    with session():
        monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0")
        assert facts() == ([total, visible], codes) and memory(visible - 1) == (0, limit * GIB)
        assert nrt.tensor_allocate(DEVICE, visible, 1, None, byref(c_void_p())) == "INVALID"


@pytest.mark.parametrize(
    ("name", "value"),
    [("NEURON_RT_VISIBLE_CORES", value) for value in ["0,2", "3-1", "64", "-1", "0-99999999999999999999", "a"]]
    + [("NEURON_RT_NUM_CORES", "65"), ("NEURON_LOGICAL_NC_CONFIG", "3"), ("NEURON_RT_EXEC_TIMEOUT", "soon")]
    + [("OPENTRN_INSTANCE", "p5"), ("OPENTRN_MACHINE", "../x"), ("OPENTRN_SIMD", "mmx"), ("NEURON_FAIL_ON_NAN", "2")],
)
def test_a_bad_setting_is_named(monkeypatch, capfd, name, value):
    monkeypatch.setenv(name, value)
    assert nrt.init(1, None, None) == "INVALID" and name in capfd.readouterr().err


@pytest.mark.parametrize(
    ("target", "settings", "status"),
    [
        ("trn1", {}, "SUCCESS"),
        ("trn1", {"OPENTRN_INSTANCE": "inf2"}, "SUCCESS"),
        ("trn1", {"OPENTRN_INSTANCE": "trn2"}, "INVALID"),
        ("trn1", {"OPENTRN_INSTANCE": "trn2", "NEURON_RT_ALLOW_LEGACY_NEFF": "TRUE"}, "SUCCESS"),
        ("trn3", {"OPENTRN_INSTANCE": "trn2", "NEURON_RT_ALLOW_LEGACY_NEFF": "1"}, "INVALID"),
        ("two cores", {"NEURON_LOGICAL_NC_CONFIG": "1"}, "INVALID"),
        ("trn2", {"NEURON_LOGICAL_NC_CONFIG": "2"}, "SUCCESS"),
    ],
)
def test_a_neff_must_fit_the_chosen_instance(target, settings, status):
    neff = assemble((EXAMPLES / "two_cores.tasm").read_text() if " " in target else ADD.replace("trn2", target))
    with session(**settings):
        assert nrt.load(neff, len(neff), 0, -1, byref(c_void_p())) == status


def test_hbm_is_limited_and_shared_as_on_the_chip(capfd):
    def with_scratch(kind):
        return ADD.replace("queue io", f"variable s {kind}\nqueue io", 1)

    with session(NEURON_LOGICAL_NC_CONFIG=1):
        models = [load(with_scratch(f"virtual offset=0 size={size * GIB}")) for size in (20, 23, 1)]
        assert memory(0) == memory(1) and memory(0)[0] // GIB == 23 and memory(2)[0] == 0
        assert nrt.tensor_allocate(DEVICE, 1, GIB, None, byref(c_void_p())) == "RESOURCE"
        assert "out of device memory" in capfd.readouterr().err
        neff = assemble(with_scratch(f"tmp-buf size={GIB}"))
        assert nrt.load(neff, len(neff), 0, -1, byref(c_void_p())) == "RESOURCE"
        free(result(nrt.tensor_allocate, DEVICE, 2, GIB, None))
        for placement in DEVICE, HOST:
            assert nrt.tensor_allocate(placement, 2, 2**64 - 1, None, byref(c_void_p())) == "RESOURCE"
        assert [nrt.unload(model) for model in models] == ["SUCCESS"] * 3 and memory(0)[0] == 0


def test_unrelated_processes_each_have_every_core(start):
    processes = [start(), start(), start(OPENTRN_MACHINE="one"), start(OPENTRN_MACHINE="two")]
    assert [process.stdout.readline() for process in processes] == ["0\n"] * 4
    assert owners() == {process.pid: list(range(64)) for process in processes}


def test_a_shared_machines_cores_have_one_owner_until_it_dies(start, state, monkeypatch, capfd):
    for name, value in {"OPENTRN_MACHINE": "m", "OPENTRN_INSTANCE": "trn2.3xlarge", "NEURON_RT_NUM_CORES": "1"}.items():
        monkeypatch.setenv(name, value)
    racers = [start() for _ in range(6)]
    assert sorted(process.stdout.readline() for process in racers) == ["0\n"] * 4 + ["4\n"] * 2
    held = owners()
    assert sorted(held.values()) == [[0], [1], [2], [3]] and sorted(listed()["devices"][0]["pids"]) == sorted(held)

    victim = next(process for process in racers if held.get(process.pid) == [2])
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "2")
    assert nrt.init(1, None, None) == "RESOURCE" and f"process {victim.pid} has 2-2" in capfd.readouterr().err
    assert start(OPENTRN_INSTANCE="trn1").stdout.readline() == "2\n"
    # A child that outlives it does not keep its core.
    print(file=victim.stdin, flush=True)
    assert victim.stdout.readline() == "forked\n"
    victim.send_signal(signal.SIGKILL)
    victim.wait()
    with session():
        assert owners()[os.getpid()] == [2] and len(list(state.glob("*.process"))) == 4
    assert os.getpid() not in owners()


def test_counters_reach_ls_and_top():
    with session(NEURON_RT_VISIBLE_CORES="5-6", NEURON_RT_EXEC_TIMEOUT=1):
        (model, inputs, outputs), _ = adder(core=1)
        tensor(np.zeros(1000, np.uint8), core=1)
        ok(nrt.execute_repeat(model, inputs, outputs, 3))
        assert nrt.execute(model, None, None) == "EXEC_BAD_INPUT"
        ok(nrt.nrta_execute_schedule(*adder(ENDLESS)[0], 0, None, None))
        (process,) = json.loads(opentrn("top", "--json", "--interval", 0.05).stdout)["processes"]
        busy, idle = process["cores"]
        assert busy["utilization"] > 0.5 or busy["failed"]["timed_out"] == 1
        assert (idle["core"], idle["completed"], idle["failed"]["bad_input"], idle["utilization"]) == (6, 3, 1, 0)
        assert (idle["models"], idle["memory_bytes"]["tensors"], idle["instructions"]) == (1, 1192, 12)
        assert opentrn("top", "-i", 0.01).stdout.splitlines()[2].split()[3:9] == ["6", "0%", "0.0", "3", "1", "1"]
        assert f"{os.getpid()} (its own) trn2.48xlarge 5-6 2" in " ".join(opentrn("ls").stdout.split())
    assert "No process" in opentrn("top", "-i", 0.01).stdout


def test_only_sharing_needs_the_folder(state, monkeypatch, capfd):
    state.write_text("a file is in the way")
    with session():
        ok(nrt.execute(*adder()[0]))
    assert "will not show this process" in capfd.readouterr().err
    assert "OPENTRN_STATE_DIR" in opentrn("ls", status=2).stderr
    monkeypatch.setenv("OPENTRN_MACHINE", "m")
    assert nrt.init(1, None, None) == "FAILURE"

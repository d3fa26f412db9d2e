"""libnrt's collectives. Each rank is a process that runs one function of this file."""

import os
import subprocess
import sys
import time
from ctypes import Structure, byref, c_bool, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np
from harness import EXAMPLES
from libnrt import assemble, nrt, ok, read, result, session, tensor, tensor_set
from ranks import ended, free_address

SUM = (EXAMPLES / "all_reduce.tasm").read_text()
FLOAT32, ADD, MAX = 0xA, 0, 2
GATHER, REDUCE, SCATTER = range(3)


class Group(Structure):
    _fields_ = [("members", c_void_p), *[(name, c_uint32) for name in ("position", "size", "rank", "ranks", "core")]]


class TensorList(Structure):
    _fields_ = [("tensors", c_void_p), ("count", c_size_t)]


def job(function, ranks, **settings):
    """Returns what each rank logged."""
    environment = os.environ | {"NEURON_RT_ROOT_COMM_ID": free_address(), **settings}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, function.__name__]
    processes = [subprocess.Popen([*command, str(rank)], env=environment, **pipes) for rank in range(ranks)]
    return [ended(process, 0) for process in processes]


def values(rank, count=1024):
    return np.arange(count, dtype=np.float32) * (-2) ** rank


def summing(rank, ranks, text=SUM, data=None):
    neff, outputs = assemble(text), [tensor(np.zeros(1024, np.float32)), tensor(np.zeros(1, np.uint32))]
    model = result(nrt.load_collectives, neff, len(neff), 0, -1, rank, ranks)
    inputs = tensor_set(x=tensor(values(rank) if data is None else data))
    return nrt.execute(model, inputs, tensor_set(sum=outputs[0], rank=outputs[1])), outputs


def prepare(rank, members, kind, op, source, target):
    members, handles, prepared = np.uint32(members), np.uint64([source, target]), c_void_p()
    group = Group(members.ctypes.data, list(members).index(rank), len(members), rank, 4, 0)
    lists = [TensorList(handles[n:].ctypes.data, 1) for n in (0, 1)]
    return nrt.nrta_cc_prepare(byref(group), *map(byref, lists), FLOAT32, op, kind, byref(prepared)), prepared


def until(function, *arguments, after=()):
    done, deadline = c_bool(), time.monotonic() + 60
    while (status := function(*arguments, byref(done), *after)) == "SUCCESS" and not done:
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return status


def everything(rank):
    ok(nrt.build_global_comm(0, rank, 4))
    ok(nrt.cc_global_comm_init(0, rank, 4))
    assert nrt.barrier(0, rank, 5) == "INVALID"
    ok(nrt.barrier(0, rank, 4))
    gathered = np.zeros((4, 5), np.uint8)
    ok(nrt.all_gather(0, rank, 4, 5, np.full(5, rank + 7, np.uint8), gathered))
    assert gathered.tolist() == [[7 + n] * 5 for n in range(4)]

    status, (total, own) = summing(rank, 4)
    assert (status, read(own, np.uint32)[0]) == ("SUCCESS", rank)
    np.testing.assert_array_equal(read(total), sum(map(values, range(4))))
    # A model for two ranks, on each half of the job.
    status, (total, own) = summing(rank % 2, 2, data=values(rank))
    assert (status, read(own, np.uint32)[0]) == ("SUCCESS", rank % 2)
    np.testing.assert_array_equal(read(total), values(rank) + values(rank ^ 1))

    members = [[2, 0], [1, 3]][rank % 2]
    one, other = (values(member, 6) for member in members)
    scattered = (one + other).reshape(2, 3)[members.index(rank)]
    for kind, op, expected in [
        (GATHER, ADD, [*one, *other]),
        (REDUCE, MAX, np.maximum(one, other)),
        (SCATTER, ADD, scattered),
    ]:
        source, target = tensor(values(rank, 6)), tensor(np.zeros(len(expected), np.float32))
        assert prepare(rank, members, kind, op, source, tensor(values(0, 7)))[0] == "INVALID"
        status, prepared = prepare(rank, members, kind, op, source, target)
        request = result(nrt.nrta_cc_schedule, byref(prepared), 0, None, kind=c_uint64)
        assert (status, prepared.value, until(nrt.nrta_is_completed, request)) == ("SUCCESS", None, "SUCCESS")
        np.testing.assert_array_equal(read(target), expected)


def test_models_and_host_collectives_on_four_processes():
    job(everything, 4)


def disagree(rank):
    status, _ = summing(rank, 2, SUM.replace("op=add", "op=max") if rank else SUM)
    assert status == nrt.barrier(0, rank, 2) == "EXEC_HW_ERR_COLLECTIVES"


def test_ranks_that_disagree_are_told_of_both_instructions():
    for log in job(disagree, 2):
        assert "ranks 0 and 1 disagree" in log and "op=add" in log and "op=max" in log


def abandon(rank):
    ok(nrt.barrier(0, rank, 2))
    if rank:
        os._exit(0)
    assert nrt.barrier(0, rank, 2) == "EXEC_HW_ERR_COLLECTIVES"


def test_a_rank_that_exits_fails_the_other():
    assert "rank 1 has gone away" in job(abandon, 2)[0]


def test_a_job_needs_an_address_and_all_its_ranks(monkeypatch):
    neff, model = assemble(SUM.replace("engine pool", "replica_groups [[[0,1]]]\nengine pool")), c_void_p()
    monkeypatch.delenv("NEURON_RT_ROOT_COMM_ID", raising=False)
    with session(OPENTRN_COLLECTIVE_TIMEOUT=0.1):
        assert nrt.load(neff, len(neff), 0, -1, byref(model)) == "INVALID"
        assert nrt.load_collectives(neff, len(neff), 0, -1, 0, 2, byref(model)) == "INVALID"
        monkeypatch.setenv("NEURON_RT_ROOT_COMM_ID", free_address())
        assert nrt.load_collectives(neff, len(neff), 0, -1, 0, 2, byref(model)) == "TIMEOUT"
        status, (total, _) = summing(0, 1)
        assert status == "SUCCESS" and read(total).tolist() == values(0).tolist()


def test_tensors_travel_over_a_link_and_only_from_the_expected_peer():
    port = free_address().split(":")[1]
    with session(NEURON_RT_ASYNC_SENDRECV_BOOTSTRAP_PORT=port, OPENTRN_COLLECTIVE_TIMEOUT=2, NEURON_RT_NUM_CORES=3):
        assert nrt.async_sendrecv_flush(0) == "FAILURE"
        for core in range(3):
            ok(nrt.async_sendrecv_init(core))
        stranger, sender = (result(nrt.async_sendrecv_connect, b"127.0.0.1", 0, core) for core in (2, 1))
        receiver = result(nrt.async_sendrecv_accept, b"127.0.0.1", 1, 0)
        assert until(nrt.async_sendrecv_test_comm, sender) == until(nrt.async_sendrecv_test_comm, receiver) == "SUCCESS"

        source, target, size = tensor(values(0, 1 << 20), 1), tensor(np.zeros(1 << 20, np.float32)), c_size_t()
        assert nrt.async_sendrecv_send_tensor(target, 0, 4, receiver, byref(c_void_p())) == "FAILURE"
        sends = [result(nrt.async_sendrecv_send_tensor, source, 8, length, sender) for length in (4_000_000, 0, 12, 12)]
        for offset, room, expected in [(4, 4_000_004, 4_000_000), (0, 4, 0), (4_100_000, 12, 12)]:
            request = result(nrt.async_sendrecv_recv_tensor, target, offset, room, receiver)
            assert (until(nrt.async_sendrecv_test_request, request, after=[byref(size)]), size.value) == (
                "SUCCESS",
                expected,
            )
        ok(nrt.async_sendrecv_flush(0))
        np.testing.assert_array_equal(read(target)[:1_000_002], [0, *range(2, 1_000_002), 0])
        short = result(nrt.async_sendrecv_recv_tensor, target, 0, 8, receiver)
        assert until(nrt.async_sendrecv_test_request, short, after=[None]) == "FAILURE"
        assert {until(nrt.async_sendrecv_test_request, request, after=[None]) for request in sends} == {"SUCCESS"}
        assert until(nrt.async_sendrecv_test_comm, stranger) == "TIMEOUT"
        ok(nrt.async_sendrecv_close(1))
        assert nrt.async_sendrecv_test_comm(sender, byref(c_bool())) == "INVALID_HANDLE"


if __name__ == "__main__":
    with session():
        globals()[sys.argv[1]](int(sys.argv[2]))

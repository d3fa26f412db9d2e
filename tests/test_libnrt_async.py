"""libnrt's queues and its system trace."""

import ctypes
import json
import os
import select
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest
from libnrt import ADD, ENDLESS, adder, free, load, memory, nrt, ok, read, result, session, tensor, tensor_set

READ, WRITE, COPY, COMPUTE = range(4)


@pytest.fixture(autouse=True)
def opened():
    with session(NEURON_RT_EXEC_TIMEOUT=1):
        yield


def submit(function, *arguments, queue=0, tracker=None):
    return result(function, *arguments, queue, tracker, kind=c_uint64)


def wait(request):
    descriptor = result(nrt.nrta_get_completion_handle, request, kind=c_int)
    assert select.select([descriptor], [], [], 60)[0]
    os.close(descriptor)
    assert result(nrt.nrta_is_completed, request, kind=c_bool)


def failures(tracker):
    entries, count = c_void_p(), c_size_t()
    ok(nrt.nrta_error_tracker_get_list(tracker, byref(entries), byref(count)))
    return np.frombuffer(ctypes.string_at(entries, 16 * count.value), np.uint64).reshape(-1, 2).tolist()


def test_a_pipeline_through_every_unit():
    values, back = np.arange(16, dtype=np.float32), np.zeros(15, np.float32)
    total, step, copy = (tensor(np.zeros(16, np.float32), core=1) for _ in range(3))
    model, inputs, outputs = load(ADD, core=1), tensor_set(a=total, b=step), tensor_set(sum=total)
    wait(submit(nrt.nrta_tensor_write, step, values, 0, 64, queue=1))
    requests = [submit(nrt.nrta_execute_schedule, model, inputs, outputs) for _ in range(100)]
    # Work in flight keeps what it needs.
    ok(nrt.unload(model))
    free(step)
    wait(requests[-1])
    assert requests == list(range(requests[0], requests[0] + 100)) and requests[0] % 2**48 == 1
    assert result(nrt.nrta_get_sequence, 1, COMPUTE, 0, kind=c_uint64) == requests[-1]
    assert result(nrt.nrta_get_sequence, 0, COMPUTE, 0, kind=c_uint64) % 2**48 == 0
    wait(submit(nrt.nrta_tensor_copy, total, 0, copy, 0, 64))
    wait(submit(nrt.nrta_tensor_read, back, copy, 4, 60))
    assert np.array_equal(back, values[1:] * 100) and memory(1)[0] == 128


def test_trackers_list_failures_and_the_queue_goes_on():
    tracker, (good, total) = result(nrt.nrta_error_tracker_create, 0), adder()
    stuck, wild = (adder(ADD.replace(*change))[0] for change in [("s8>=16", "s8>=17"), ("from=b(0)", "from=b(4)")])
    assert failures(tracker) == []
    requests = [submit(nrt.nrta_execute_schedule, *each, tracker=tracker) for each in (stuck, wild, good)]
    wait(requests[2])
    assert failures(tracker) == failures(tracker) == [[requests[0], 5], [requests[1], 1006]]
    assert read(total)[1] == 1.5
    assert nrt.nrta_execute_schedule(*adder(core=1)[0], 0, tracker, None) == "INVALID"
    nrt.nrta_error_tracker_destroy(tracker)
    assert nrt.nrta_execute_schedule(*good, 0, tracker, None) == "INVALID_HANDLE"


def test_bad_requests_fail_at_once():
    (model, inputs, outputs), total = adder()
    assert nrt.nrta_execute_schedule(model, inputs, outputs, 1, None, None) == "INVALID"
    assert nrt.nrta_execute_schedule(model, outputs, inputs, 0, None, None) == "EXEC_BAD_INPUT"
    assert nrt.nrta_tensor_read(np.zeros(99), total, 1, 64, 0, None, None) == "INVALID"
    request = submit(nrt.nrta_execute_schedule, model, inputs, outputs)
    for unknown in 0, request + 1, request + 2**60:
        assert nrt.nrta_is_completed(unknown, byref(c_bool())) == "INVALID"


def test_a_full_queue_says_so_and_closing_finishes_it():
    total = np.zeros(16, np.float32)
    attached, ones = result(nrt.tensor_allocate_empty, None), tensor(total + 1)
    ok(nrt.tensor_attach_buffer(attached, total, 64))
    arguments = load(ADD), tensor_set(a=attached, b=ones), tensor_set(sum=attached)
    submit(nrt.nrta_execute_schedule, *adder(ENDLESS)[0])
    statuses = [nrt.nrta_execute_schedule(*arguments, 0, None, None) for _ in range(1100)]
    nrt.close()
    assert set(statuses) == {"SUCCESS", "QUEUE_FULL"} and total[0] == statuses.count("SUCCESS") >= 1023


def fetch(options=None):
    text, length = c_void_p(), c_size_t()
    ok(nrt.sys_trace_fetch_events(byref(text), byref(length), options))
    assert len(ctypes.string_at(text)) == length.value
    events = json.loads(ctypes.string_at(text))["events"]
    nrt.sys_trace_buffer_free(text)
    return events


def test_the_trace_pairs_its_events():
    ok(nrt.sys_trace_start(None))
    assert nrt.sys_trace_start(None) == "INVALID"
    arguments, total = adder(ADD.replace("name adder", r'name "a\"b"'), core=2)
    ok(nrt.execute(*arguments))
    read(total)
    events = fetch()
    started = [event["event_type"].removeprefix("nrt_") for event in events if event["phase"] == "start"]
    assert started == ["tensor_allocate", "tensor_write"] * 3 + ["load", "execute", "nc_exec_running", "tensor_read"]
    start, stop = (event for event in events if event["event_type"] == "nc_exec_running")
    assert start["tracking_id"] == stop["tracking_id"] and stop["phase"] == "stop"
    assert start["data"]["nc_timestamp_ns"] < stop["data"]["nc_timestamp_ns"] and start["data"]["model_name"] == 'a"b'
    assert {event["nc_idx"] for event in events} == {2} and fetch() == []
    ok(nrt.sys_trace_stop())


def test_trace_filters():
    config, names, count = result(nrt.sys_trace_config_allocate), ctypes.POINTER(c_char_p)(), c_size_t()
    ok(nrt.sys_trace_get_event_types(byref(names), byref(count)))
    for name in names[: count.value]:
        ok(nrt.sys_trace_config_set_capture_enabled_for_event_type(config, name, name == b"nrt_tensor_write"))
    nrt.sys_trace_free_event_types(names, count)
    ok(nrt.sys_trace_config_get_enabled_event_types(config, byref(names), byref(count)))
    assert names[: count.value] == [b"nrt_tensor_write"]
    assert nrt.sys_trace_config_set_capture_enabled_for_event_type(config, b"no such", True) == "INVALID"
    nrt.sys_trace_config_set_capture_enabled_for_nc(config, 1, False)
    nrt.sys_trace_config_set_max_events_per_nc(config, 4)
    ok(nrt.sys_trace_start(config))
    nrt.sys_trace_config_free(config)
    for size in range(9):
        tensor(np.zeros(size, np.uint8), core=size % 3)
    options = result(nrt.sys_trace_fetch_options_allocate)
    nrt.sys_trace_fetch_options_set_nc_idx(options, 2)
    nrt.sys_trace_fetch_options_set_max_events_per_nc(options, 2)
    assert [event["data"]["size"] for event in fetch(options)] == [5, 5]
    nrt.sys_trace_fetch_options_set_defaults(options)
    assert [event["data"]["size"] for event in fetch(options)] == [3, 3, 6, 6, 8, 8]


def test_a_trace_in_a_file(tmp_path):
    ok(nrt.trace_start(False))
    tensor(np.zeros(1))
    ok(nrt.trace_stop(bytes(tmp_path / "trace.json")))
    events = json.loads((tmp_path / "trace.json").read_text())["events"]
    assert [event["event_type"] for event in events] == ["nrt_tensor_write"] * 2

"""libnrt's queues and its system trace."""

import ctypes
import json
import os
import select
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint64, c_void_p

import ml_dtypes
import numpy as np
import pytest
from libnrt import ADD, ENDLESS, adder, free, load, memory, nrt, ok, read, result, session, tensor, tensor_set

TENSOR_OP, COMPUTE, COLLECTIVES = range(3)
UNTOUCHED = -1


@pytest.fixture(autouse=True)
def opened():
    with session(NEURON_RT_EXEC_TIMEOUT=1, NEURON_RT_XU_COMPUTE_MAX_QUEUED_REQUESTS=50):
        yield


def submit(function, *arguments, queue=0, status=None):
    return result(function, *arguments, queue, status, kind=c_uint64)


def count(event):
    assert select.select([event], [], [], 60)[0]
    return os.eventfd_read(event)


@pytest.fixture
def events():
    made = [os.eventfd(0, os.EFD_NONBLOCK) for _ in range(3)]
    yield made
    nrt.close()
    for event in made:
        os.close(event)


def wait(request):
    event = os.eventfd(0, os.EFD_NONBLOCK)
    ok(nrt.nrta_event_register_seq_id_completion(request, event))
    assert count(event) == 1 and result(nrt.nrta_is_completed, request, kind=c_bool)
    os.close(event)


def test_a_pipeline_through_every_unit():
    values, back = np.arange(16, dtype=np.float32), np.zeros(15, np.float32)
    total, step, copy = (tensor(np.zeros(16, np.float32), core=1) for _ in range(3))
    model, inputs, outputs = load(ADD, core=1), tensor_set(a=total, b=step), tensor_set(sum=total)
    written = submit(nrt.nrta_tensor_write, step, values, 0, 64, 1, queue=1)
    wait(written)
    assert result(nrt.nrta_get_sequence, 1, TENSOR_OP, 1, kind=c_uint64) == written
    requests = [submit(nrt.nrta_execute_schedule, model, inputs, outputs) for _ in range(50)]
    # Work in flight keeps what it needs.
    ok(nrt.unload(model))
    free(step)
    wait(requests[-1])
    assert requests == list(range(requests[0], requests[0] + 50)) and requests[0] % 2**48 == 1
    assert result(nrt.nrta_get_sequence, 1, COMPUTE, 0, kind=c_uint64) == requests[-1]
    assert result(nrt.nrta_get_sequence, 0, COMPUTE, 0, kind=c_uint64) % 2**48 == 0
    # One queue orders copies and reads.
    submit(nrt.nrta_tensor_copy, total, 0, copy, 0, 64, 1)
    wait(submit(nrt.nrta_tensor_read, back, copy, 4, 60, 1))
    assert np.array_equal(back, values[1:] * 50) and memory(1)[0] == 128


def test_each_request_gets_four_bytes_of_status_and_a_stuck_one_degrades_its_unit():
    (good, total), statuses = adder(), np.full(8, UNTOUCHED, np.int32)
    wild, stuck = (adder(text)[0] for text in [ADD.replace("from=b(0)", "from=b(4)"), ENDLESS])
    runs = enumerate([wild, good, stuck, good])
    wait([submit(nrt.nrta_execute_schedule, *each, status=statuses[2 * n :]) for n, each in runs][-1])
    assert statuses[::2].tolist() == [1006, 0, 5, 101] and set(statuses[1::2]) == {UNTOUCHED}
    assert nrt.nrta_execute_schedule(*good, 0, None, None) == "EXEC_UNIT_UNRECOVERABLE"
    wait(submit(nrt.nrta_execute_schedule, *adder(core=1)[0]))
    assert read(total)[1] == 1.5


def test_events_are_replaced_removed_and_counted(events):
    each, replaced, last = events
    good = adder()[0]
    ok(nrt.nrta_event_register_xu_completion(0, COMPUTE, 0, each))
    first, second = (submit(nrt.nrta_execute_schedule, *run) for run in (adder(ENDLESS)[0], good))
    for request, event in [(first, replaced), (first, -1), (second, replaced), (second, last)]:
        ok(nrt.nrta_event_register_seq_id_completion(request, event))
    assert count(last) == 1 and result(nrt.nrta_is_completed, second, kind=c_bool) and count(each) == 2
    ok(nrt.nrta_event_register_xu_completion(1, COMPUTE, 0, each))
    ok(nrt.nrta_event_register_xu_completion(1, COMPUTE, 0, -1))
    wait(submit(nrt.nrta_execute_schedule, *adder(core=1)[0]))
    assert select.select(events, [], [], 0)[0] == []
    assert nrt.nrta_event_register_seq_id_completion(second + 1, last) == "INVALID"
    assert nrt.nrta_event_register_xu_completion(0, COMPUTE, 0, 2**30) == "INVALID"
    assert nrt.nrta_event_register_xu_completion(0, COLLECTIVES, 1, each) == "INVALID"


def test_bad_requests_fail_at_once():
    (model, inputs, outputs), total = adder()
    assert nrt.nrta_execute_schedule(model, inputs, outputs, 1, None, None) == "INVALID"
    assert nrt.nrta_execute_schedule(model, outputs, inputs, 0, None, None) == "EXEC_BAD_INPUT"
    for offset, core, queue in [(1, 0, 0), (0, 64, 0), (0, 0, 2)]:
        assert nrt.nrta_tensor_read(np.zeros(99), total, offset, 64, core, queue, None, None) == "INVALID"
    request = submit(nrt.nrta_execute_schedule, model, inputs, outputs)
    for unknown in 0, request + 1, request + 2**60:
        assert nrt.nrta_is_completed(unknown, byref(c_bool())) == "INVALID"


@pytest.mark.parametrize(("setting", "depth"), [("", 8), (3, 3), (1000, 63)])
def test_a_full_queue_says_so_and_closing_finishes_it(setting, depth):
    nrt.close()
    statuses = np.full(70, UNTOUCHED, np.int32)
    with session(NEURON_RT_EXEC_TIMEOUT=1, NEURON_RT_XU_COMPUTE_MAX_QUEUED_REQUESTS=setting):
        endless = adder(ENDLESS)[0]
        answers = [nrt.nrta_execute_schedule(*endless, 0, statuses[n:], None) for n in range(70)]
    assert answers == ["SUCCESS"] * depth + ["QUEUE_FULL"] * (70 - depth)
    assert statuses.tolist() == [5] + [101] * (depth - 1) + [UNTOUCHED] * (70 - depth)


def operand(handle, first, dtype):
    """An `nrt_compute_tensor_t`."""
    return np.uint64([handle, first, {"bfloat16": 6, "float16": 7, "int32": 8, "float32": 10}[np.dtype(dtype).name]])


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16])
def test_casts_agree_with_numpy(narrow):
    values = np.random.default_rng(0).standard_normal(2503).astype(np.float32) * 100
    values[3:6] = np.inf, -0.0, 1 + 2**-8
    wide, small = tensor(values), tensor(np.zeros(2507, narrow))
    there, back = operand(wide, 3, np.float32), operand(small, 7, narrow)
    wait(submit(nrt.nrta_tensor_cast, there, back, 2500, 0))
    assert read(small, narrow).tobytes() == bytes(14) + values[3:].astype(narrow).tobytes()
    ok(nrt.tensor_cast(back, there, 2500))
    assert np.array_equal(read(wide), [*values[:3], *values[3:].astype(narrow).astype(np.float32)])
    assert {nrt.tensor_cast(there, back, n) for n in (2501, 2**63)} == {nrt.tensor_cast(there, there, 1)} == {"INVALID"}
    assert nrt.tensor_cast(there, operand(small, 0, np.int32), 1) == "FAILURE"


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

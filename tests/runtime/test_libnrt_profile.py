"""libnrt's device profiles, and the modelled time in its system trace."""

import ctypes
import json
import os
from ctypes import byref, c_char_p, c_size_t

import opentrn
import pytest
from libnrt import ADD, adder, assemble, nrt, ok, read, result, session

MODEL = opentrn.load(assemble(ADD))


def check_trace(path, model=MODEL):
    report = model.profile(trace=path)
    assert report["trace"]["time"] == "modelled" and report["trace"]["total_ns"] == pytest.approx(
        report.total_ns, abs=1
    )


def test_a_block_that_begins_after_the_session_has_its_times():
    with session():
        arguments, _ = adder()
        with opentrn.modelled_time() as times:
            ok(nrt.execute(*arguments))
    assert times.total_ns == pytest.approx(MODEL.profile().total_ns, abs=1)


def test_one_models_profile(tmp_path):
    path = bytes(tmp_path / "new" / "p.ntff")
    with session():
        arguments, total = adder()
        assert nrt.profile_stop(path) == "INVALID"
        ok(nrt.profile_start(arguments[0], path))
        assert nrt.profile_start(arguments[0], path) == "INVALID"
        ok(nrt.execute(*adder()[0]))
        assert nrt.profile_stop(path) == "INVALID" and not os.path.exists(path)
        ok(nrt.profile_start(arguments[0], path))
        ok(nrt.execute(*arguments))
        assert read(total)[3] == 3.5
        ok(nrt.unload(arguments[0]))
        ok(nrt.profile_stop(path))
    check_trace(path.decode())


def test_continuous_profiles(tmp_path):
    options = result(nrt.profile_continuous_options_allocate)
    assert nrt.profile_continuous_options_set_output_dir(options, b"") == "INVALID"
    ok(nrt.profile_continuous_options_set_output_dir(options, bytes(tmp_path)))
    with session():
        ok(nrt.profile_continuous_start(options))
        ok(nrt.execute(*adder(core=1)[0]))
        assert [nrt.profile_continuous_save(core, options) for core in (0, 1, 1)] == ["INVALID", "SUCCESS", "SUCCESS"]
        ok(nrt.profile_continuous_stop())
        assert nrt.profile_continuous_save(1, options) == "INVALID"
    ok(nrt.profile_continuous_options_free(options))
    first, _second = tmp_path.iterdir()
    check_trace(first)


def test_an_inspection_from_the_environment_is_saved_at_the_close(tmp_path):
    with session(NEURON_RT_INSPECT_ENABLE=1, NEURON_RT_INSPECT_OUTPUT_DIR=tmp_path):
        ok(nrt.inspect_begin())
        arguments, _ = adder()
        for _ in range(2):
            ok(nrt.execute(*arguments))
    folder = tmp_path / f"pid_{os.getpid()}" / "1"
    check_trace(*folder.glob("*.ntff"), opentrn.load(*folder.glob("*.neff")))
    events = json.loads((folder / "ntrace.json").read_text())["events"]
    runs = [event["data"] for event in events if event["event_type"] == "nc_exec_running"]
    times = [data["nc_timestamp_ns"] for data in runs]
    assert times == sorted(times) and all(data["nc_time_is_modelled"] for data in runs)
    assert times[1] - times[0] == times[3] - times[2] == pytest.approx(MODEL.profile().total_ns, abs=1)


def test_an_inspection_of_failures(tmp_path):
    config, names, count = result(nrt.inspect_config_allocate), ctypes.POINTER(c_char_p)(), c_size_t()
    ok(nrt.inspect_config_set_output_dir(config, bytes(tmp_path)))
    ok(nrt.inspect_config_set_session_id(config, 7))
    ok(nrt.inspect_config_set_enable_inspect_on_fail(config, True))
    assert nrt.inspect_config_set_activity(config, b"no such", True) == "INVALID"
    ok(nrt.inspect_config_set_activity(config, b"all", False))
    ok(nrt.inspect_config_set_activity(config, b"device_profile", True))
    ok(nrt.inspect_config_get_enabled_activity_types(config, byref(names), byref(count)))
    assert names[: count.value] == [b"device_profile"]
    nrt.inspect_config_free_activity_types(names, count)
    faulty = ADD.replace("to=sum(0)[64]", "to=sum(32)[64]")
    with session():
        ok(nrt.inspect_begin_with_options(config))
        assert nrt.profile_continuous_start(None) == "INVALID"
        ok(nrt.execute(*adder()[0]))
        assert nrt.execute(*adder(faulty)[0]) != "SUCCESS"
        ok(nrt.inspect_stop())
    ok(nrt.inspect_config_free(config))
    assert sorted(path.suffix for path in tmp_path.glob("*/7/*")) == [".neff", ".ntff"]


def test_exports_save_what_there_is_so_far_after_the_warmup(tmp_path):
    settings = {"DEVICE_PROFILE": "session", "DEVICE_PROFILE_NUM_WARMUP": 1, "ENABLE": 1, "OUTPUT_DIR": tmp_path}
    path = ctypes.create_string_buffer(4096)
    ok(nrt.inspect_get_instance_output_dir(bytes(tmp_path), path, len(path)))
    assert nrt.inspect_get_instance_output_dir(bytes(tmp_path), path, len(path.value)) == "INVALID"
    folder = tmp_path / path.value.decode() / "1"
    with session(**{f"NEURON_RT_INSPECT_{name}": value for name, value in settings.items()}):
        arguments, _ = adder()
        ok(nrt.execute(*arguments))
        ok(nrt.inspect_export(3))
        assert [file.name for file in folder.iterdir()] == ["ntrace_1.json"]
        ok(nrt.execute_repeat(*arguments, 2))
        ok(nrt.inspect_export(2))
        check_trace(*folder.glob("*.ntff"))
        assert nrt.inspect_export(4) == "INVALID"
    traces = [json.loads((folder / name).read_text())["events"] for name in ("ntrace_1.json", "ntrace.json")]
    assert [sum(event["event_type"] == "nc_exec_running" for event in events) for events in traces] == [2, 4]

"""libnrt's synchronous interface: states, tensors, executions and their status codes."""

import ctypes
import json
import re
import struct
import subprocess
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import EXAMPLES, ROOT, copying_program, vendor_neffs
from libnrt import (
    ADD,
    DEVICE,
    ENDLESS,
    HOST,
    LIBRARY,
    PROTOTYPES,
    STATUS,
    adder,
    assemble,
    free,
    load,
    memory,
    nrt,
    ok,
    read,
    result,
    session,
    tensor,
    tensor_set,
)

SUMS = np.arange(16) + 0.5


@pytest.fixture
def opened():
    with session():
        yield


def documented():
    """Each function in the manual's table, with the row's last cell."""
    rows = (ROOT / "docs/runtime.md").read_text().split("## Functions")[1].split("\n## ")[0].splitlines()
    cells = [row.split("|") for row in rows if row.startswith("| `nrt")]
    return [(name, row[-2].strip()) for row in cells for name in re.findall(r"`(nrta?_\w+)`", row[1])]


def test_exports_headers_and_manual_are_one_list():
    symbols = subprocess.run(["nm", "-D", "--defined-only", LIBRARY], capture_output=True, text=True, check=True)
    exported = {line.split()[-1] for line in symbols.stdout.splitlines()}
    assert exported == {f"{name}@@NRT_{3 if name.startswith('nrta_') else 2}.0.0" for name in PROTOTYPES}
    assert sorted(name for name, _ in documented()) == sorted(PROTOTYPES)
    assert len(PROTOTYPES) == 143
    assert "[libnrt.so.1]" in subprocess.run(["readelf", "-d", LIBRARY], capture_output=True, text=True).stdout


@pytest.mark.parametrize("state", ["open", "closed"])
def test_every_function_survives_nulls_and_is_as_supported_as_the_manual_says(state, capfd):
    with session():
        if state == "closed":
            nrt.close()
        for name, note in documented():
            if name not in ("nrt_init", "nrt_close"):
                kind, arguments = PROTOTYPES[name]
                nulls = [None if "*" in argument else 0 for argument in arguments.split(",") if argument != "void"]
                status = getattr(nrt, name.removeprefix("nrt_"))(*nulls)
                refused = "not supported" in capfd.readouterr().err
                assert state == "closed" or refused == note.startswith("Not supported"), name
                assert not (refused and status == "SUCCESS"), name


def test_status_names():
    assert {code: nrt.get_status_as_str(code).decode() for code in STATUS} == {c: f"NRT_{n}" for c, n in STATUS.items()}
    assert nrt.get_status_as_str(8) == b"UNKNOWN STATUS"


def test_states():
    script = f"""
import ctypes
nrt, out = ctypes.CDLL({LIBRARY.name!r}), ctypes.byref(ctypes.c_void_p())
for step in [lambda: nrt.nrt_close() and 0, lambda: nrt.nrt_init(1, 0, 0), lambda: nrt.nrt_init(1, 0, 0)] * 2:
    print(step(), nrt.nrt_allocate_tensor_set(out))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["0 13", "0 0", "0 0", "0 14", "0 0", "0 0"]


def test_stale_and_foreign_handles(capfd):
    with session():
        (model, inputs, outputs), total = adder()
        assert nrt.execute(total, inputs, outputs) == nrt.execute(0x1234, inputs, outputs) == "INVALID_HANDLE"
        assert nrt.execute(None, inputs, outputs) == "INVALID"
        variable = c_void_p(total)
        nrt.tensor_free(byref(variable))
        assert variable.value is None
        free(total)
        assert nrt.execute(model, inputs, outputs) == nrt.tensor_memset(total, 0, 0, 1) == "INVALID_HANDLE"
        assert '"sum" in the tensor set' in capfd.readouterr().err
        info = result(nrt.get_model_tensor_info, model)
        assert [nrt.free_model_tensor_info(info) for _ in range(2)] == ["SUCCESS", "INVALID_HANDLE"]
        assert [nrt.unload(model) for _ in range(2)] == ["SUCCESS", "INVALID_HANDLE"]
        earlier = load(ADD)
    with session():
        assert nrt.unload(earlier) == "INVALID_HANDLE"
        assert memory()[0] == 0


@pytest.mark.parametrize("size", [0, 1, 5, 4097, (2 << 20) + 1])
def test_tensors_agree_with_an_array(opened, size):
    random, mirror = np.random.default_rng(size), np.full(size, 0xFF, np.uint8)
    whole = result(nrt.tensor_allocate, DEVICE, 1, size, b"whole")
    for step in range(30):
        start, end = sorted(random.integers(0, size + 1, 2).tolist())
        part, length = result(nrt.tensor_allocate_slice, whole, start, end - start, None), end - start
        if step % 3 == 0:
            mirror[start:end] = random.integers(0, 256, length)
            ok(nrt.tensor_write(part, mirror[start:end], 0, length))
        elif step % 3 == 1:
            mirror[start:end] = step
            ok(nrt.tensor_memset(part, 0, step + 256, length))
        else:
            mirror[size - length :] = mirror[start:end].copy()
            ok(nrt.tensor_copy(part, 0, whole, size - length, length))
        assert np.array_equal(read(whole, np.uint8), mirror)
        free(part)
    for offset, length in [(0, size + 1), (size, 1), (2**64 - 1, 2), (2, 2**64 - 1)]:
        assert (
            nrt.tensor_read(whole, mirror, offset, length) == nrt.tensor_memset(whole, offset, 0, length) == "INVALID"
        )
        assert nrt.tensor_allocate_slice(whole, offset, length, None, byref(c_void_p())) == "INVALID"


def test_a_slice_keeps_its_storage_and_its_charge(opened):
    whole = tensor(np.arange(8, dtype=np.float32))
    part = result(nrt.tensor_allocate_slice, whole, 8, 8, None)
    assert nrt.tensor_get_va(part) == nrt.tensor_get_va(whole) + 8
    free(whole)
    assert read(part).tolist() == [2, 3] and memory()[0] == 32
    free(part)
    assert memory()[0] == 0


def test_copies_between_cores_are_refused(opened):
    here, there, host = tensor(SUMS), tensor(SUMS * 2, core=1), tensor(SUMS, core=-1, placement=HOST)
    assert nrt.tensor_copy(there, 0, here, 0, 8) == "INVALID"
    ok(nrt.tensor_copy(there, 0, host, 0, SUMS.nbytes))
    assert np.array_equal(read(host, np.float64), SUMS * 2)
    info = np.zeros(3, np.uint64)
    ok(nrt.tensor_get_device_allocation_info(there, info))
    assert (info[1], info.view(np.int32)[4]) == (SUMS.nbytes, 1)
    assert nrt.tensor_get_device_allocation_info(host, info) == "INVALID"


def test_batches_are_all_or_nothing(opened):
    first, second, data = tensor(np.zeros(4, np.uint8)), tensor(np.zeros(4, np.uint8)), np.arange(1, 9, dtype=np.uint8)
    at = data.ctypes.data
    operations = np.array([[0, 1, at], [2, 2, at + 1], [1, 4, at + 3]], np.uint64)
    batches = np.array([[first, operations.ctypes.data, 2], [second, operations[2:].ctypes.data, 1]], np.uint64)
    assert nrt.tensor_write_batch(batches, 2, False) == "INVALID" and not read(first, np.uint8).any()
    operations[2, 1] = 3
    ok(nrt.tensor_write_batch(batches, 2, False))
    assert [*read(first, np.uint8), *read(second, np.uint8)] == [1, 0, 2, 3, 0, 4, 5, 6]
    data[:] = 0
    ok(nrt.tensor_read_batch(batches, 2, True))
    assert data.tolist() == [1, 2, 3, 4, 5, 6, 0, 0]


def test_attached_buffers_are_used_in_place_at_any_alignment(opened):
    raw, attached = np.zeros(65, np.uint8), result(nrt.tensor_allocate_empty, b"x")
    assert nrt.tensor_get_size(attached) == 0 and nrt.tensor_read(attached, raw, 0, 0) == "INVALID"
    raw[1:] = np.arange(16, dtype=np.float32).view(np.uint8)
    ok(nrt.tensor_attach_buffer(attached, raw[1:], 64))
    inputs = tensor_set(a=attached, b=attached, unused=attached)
    assert result(nrt.get_tensor_from_tensor_set, inputs, b"b") == attached
    assert nrt.get_tensor_from_tensor_set(inputs, b"c", byref(c_void_p())) == "FAILURE"
    ok(nrt.execute_repeat(load(ADD), inputs, tensor_set(sum=attached), 3))
    assert np.array_equal(raw[1:].view(np.float32), np.arange(16) * 8)
    assert [nrt.tensor_check_output_completion(attached, 1000, n) for n in (3, 4)] == ["SUCCESS", "TIMEOUT"]
    ok(nrt.tensor_reset_output_completion(attached))
    assert nrt.tensor_check_output_completion(attached, 0, 1) == "TIMEOUT"


@pytest.mark.parametrize("output", ["the input", "left out", "another"])
def test_an_aliased_output(opened, output):
    a, b, other = (tensor(np.full(16, value, np.float32)) for value in (1, 2, 0))
    outputs = {"the input": {"sum": a}, "left out": {}, "another": {"sum": other}}[output]
    model = load(ADD.replace("output sum float32[16]", "output sum float32[16] alias=a"))
    ok(nrt.execute(model, tensor_set(a=a, b=b), tensor_set(**outputs)))
    assert (read(a)[0], read(other)[0]) == ((1, 3) if output == "another" else (3, 0))


def test_model_information(opened):
    models = [load((EXAMPLES / "two_cores.tasm").read_text(), core=-1) for _ in range(2)]
    core, written = c_uint32(), c_size_t()
    ok(nrt.get_model_info(models[1], byref(core), 64, byref(written)))
    assert (core.value, written.value, result(nrt.get_model_vnc_count, models[1], kind=c_uint32)) == (1, 4, 1)
    info = result(nrt.get_model_tensor_info, models[0])
    assert c_uint64.from_address(info).value == 2
    entries = struct.iter_unpack("256sINIPI4x", ctypes.string_at(info + 8, 2 * 296))
    found = [
        (n.rstrip(b"\0"), use, size, kind, list((c_uint32 * rank).from_address(shape)))
        for n, use, size, kind, shape, rank in entries
    ]
    assert found == [(b"x", 0, 524288, 10, [2, 128, 512]), (b"y", 1, 262144, 10, [128, 512])]
    ok(nrt.free_model_tensor_info(info))
    version = np.full(40, 0xFF, np.uint8)
    ok(nrt.get_version(version, 39))
    assert version[0] == 2 and version[32:].tobytes() == b"opentrn\xff"


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("wait=s8>=16", "wait=s8>=17", "TIMEOUT", "deadlock"),
        ("from=b(0)", "from=b(4)", "EXEC_OOB", "out of bounds"),
        ("input b float32[16]", "input b float32[17]", "EXEC_BAD_INPUT", "68 bytes, not 64"),
        ("output sum", "input c uint8[1]\noutput sum", "EXEC_BAD_INPUT", '"c" (uint8[1]) is not in the input set'),
    ],
)
def test_a_failed_execution_gives_the_vendors_status_and_our_diagnosis(opened, capfd, old, new, status, words):
    assert nrt.execute(*adder(ADD.replace(old, new))[0]) == status
    assert words in capfd.readouterr().err
    arguments, total = adder()
    ok(nrt.execute(*arguments))
    assert np.array_equal(read(total), SUMS)


def test_files_that_do_not_load(opened):
    neff, model = assemble(ADD), byref(c_void_p())
    for damaged in [b"", b"text", neff[:1100], neff[:-1] + bytes([neff[-1] ^ 1])]:
        assert nrt.load(damaged, len(damaged), 0, -1, model) == "INVALID"
    assert nrt.load(neff[:24] + b"\x09" + neff[25:], len(neff), 0, -1, model) == "UNSUPPORTED_NEFF_VERSION"
    assert nrt.load(neff, len(neff), 64, -1, model) == "LOAD_NOT_ENOUGH_NC"
    assert nrt.load(neff, len(neff), -2, -1, model) == "INVALID"
    assert memory()[0] == 0


def test_the_timeout():
    with session(NEURON_RT_EXEC_TIMEOUT=1):
        arguments, start = adder(ENDLESS)[0], time.monotonic()
        assert nrt.execute(*arguments) == "TIMEOUT" and time.monotonic() - start >= 1


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3", "float8_e4m3fn"])
def test_nan_is_an_error_on_request(tmp_path, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    program, patterns = copying_program(tmp_path, dtype, (1,)).read_text(), np.arange(256, dtype=np.uint8)
    values = patterns.view(dtype) if dtype.itemsize == 1 else np.array([0, np.inf, -np.inf, np.nan, -np.nan], dtype)
    for settings in [{}, {"NEURON_FAIL_ON_NAN": 1}]:
        with session(**settings, NEURON_RT_LOG_LEVEL="quiet"):
            model, outputs = load(program), tensor_set(y=tensor(values[:1]))
            statuses = [nrt.execute(model, tensor_set(x=tensor(value)), outputs) for value in values[:, None]]
            assert statuses == ["EXEC_COMPLETED_WITH_NUM_ERR" if settings and x != x else "SUCCESS" for x in values]


def test_log_and_report_files(tmp_path, capfd):
    log, report = tmp_path / "log", tmp_path / "report"
    settings = {"NEURON_RT_LOG_LEVEL": "info", "OPENTRN_SIMD": "portable"}
    with session(NEURON_RT_LOG_LOCATION=log, OPENTRN_REPORT=report, **settings):
        ok(nrt.execute_repeat(*adder(core=3)[0], 2))
    assert "INFO loaded model" in log.read_text()
    assert capfd.readouterr().err == ""
    reports = [json.loads(line) for line in report.read_text().splitlines()]
    assert [(each["simd"]["executed"], each["libnrt"]["core"]) for each in reports] == [("portable", 3)] * 2


def test_the_implicit_asynchronous_mode_is_ignored_with_a_warning(capfd):
    posted = []
    callback = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_uint32, c_uint64, c_int)(lambda *all: posted.append(all))
    with session(NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS=3):
        ok(nrt.register_async_exec_callback(callback, 77))
        assert nrt.execute(*adder(ADD.replace("s8>=16", "s8>=17"))[0]) == "TIMEOUT"
    assert posted == [] and "is ignored" in capfd.readouterr().err


def test_a_cores_device_and_memory_report(capfd):
    with session(NEURON_RT_VISIBLE_CORES="7-9"):
        assert [result(nrt.get_device_id, core, kind=c_int) for core in range(3)] == [1, 2, 2]
        tensor(np.zeros(100, np.uint8), core=1)
        ok(nrt.debug_log_oom_report(1))
        assert "tensors 100" in capfd.readouterr().err and nrt.debug_log_oom_report(3) == "INVALID"


def test_a_vendor_neff_gives_the_same_bytes_as_from_python(opened):
    path = min(vendor_neffs(), key=lambda path: path.stat().st_size)
    model = opentrn.load(path)
    inputs = {spec.name: np.ones(spec.shape, spec.dtype) for spec in model.inputs}
    expected = model.run(inputs)
    outputs = {name: tensor(np.zeros_like(array)) for name, array in expected.items()}
    given = tensor_set(**{name: tensor(array) for name, array in inputs.items()})
    ok(nrt.execute(load(path.read_bytes()), given, tensor_set(**outputs)))
    assert all(read(outputs[name], np.uint8).tobytes() == array.tobytes() for name, array in expected.items())

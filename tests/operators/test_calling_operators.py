"""Custom operators from HLO, NumPy, JAX, NKI and libnrt, against NumPy."""

import ctypes
import json
import re
import subprocess

import gpsimd
import harness
import jax
import libnrt
import ml_dtypes
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from gpsimd import needs_compiler
from harness import EXAMPLES
from libnrt import nrt
from nki.gpsimd import call as nki_call
from opentrn import _native
from workbench import assert_bits, normal, random_bits

pytestmark = needs_compiler
SOURCE = r"""
#include <opentrn.h>
#include <string.h>

/* Output 0 is input 0 backwards, and output 1 what the operator saw of input 0. */
OPENTRN_OPERATOR(reverse) {
    const opentrn_tensor *in = call->inputs, *out = call->outputs;
    opentrn_range mine = opentrn_share(in->elements);
    for (uint32_t n = mine.begin; n < mine.end; n++)
        memcpy(opentrn_at(out, n), opentrn_at(in, in->elements - 1 - n), in->element_bytes);
    if (opentrn_core_id() == 0 && call->output_count > 1) {
        uint32_t seen[5] = {in->dtype, in->elements, in->shape[0], in->shape[1], in->rows};
        for (int n = 0; n < 5; n++) OPENTRN_AT(uint32_t, &out[1], n) = seen[n];
    }
}

OPENTRN_OPERATOR(version) {
    if (opentrn_core_id() == 0) OPENTRN_AT(int32_t, call->outputs, 0) = VERSION;
}

/* Every core adds its share to the one total. */
OPENTRN_OPERATOR(racy_sum) {
    opentrn_range mine = opentrn_share(call->inputs->elements);
    if (opentrn_core_id() == 0) OPENTRN_AT(int32_t, call->outputs, 0) = 0;
    for (uint32_t n = mine.begin; n < mine.end; n++)
        OPENTRN_AT(int32_t, call->outputs, 0) += OPENTRN_AT(int32_t, call->inputs, n);
}
"""
SEEN = ((5,), "uint32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operators")
    (folder / "test.c").write_text(SOURCE)
    opentrn.operators.build(folder / "test.c", *EXAMPLES.glob("operators/*.c"), flags=["-DVERSION=1"]).save(
        folder / "test.elf"
    )
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return opentrn.operators.load(folder / "test.elf")


def graph(folder, name, given, result):
    return f"""HloModule m
        ENTRY main {{
          x = {given} parameter(0)
          ROOT y = {result} custom-call(x), custom_call_target="OpentrnOperator", backend_config="{name}@{folder}/test.elf"
        }}"""  # noqa: E501


@pytest.mark.parametrize(
    "dtype, code, shape",
    [
        ("float32", 10, (5, 127)),
        ("float32", 10, ()),
        ("int8", 2, (4097, 1)),
        ("int64", 12, (129,)),
        ("bool", 3, (3, 5)),
        (ml_dtypes.bfloat16, 6, (2, 70000)),
        (ml_dtypes.float8_e4m3fn, 3, (7,)),
        ("uint16", 5, (3, 0)),
    ],
)
def test_types_and_shapes_reach_the_operator(library, dtype, code, shape):
    x = random_bits(np.uint8, *shape) > 127 if dtype == "bool" else random_bits(dtype, *shape)
    y, seen = library["reverse"](x, outputs=[x, SEEN])
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.ravel()[::-1].tobytes())
    assert seen.tolist() == [code, x.size, *(*(shape or [1]), 0)[:2], 1]


def test_the_call_that_torch_neuronx_writes(folder):
    config = f"version=1.0;name=reverse;path={folder}/test.elf;hash=0;ulib_to_ucode_version=1;ulib_to_isa_version=1;"
    hlo = f"""e {{ x = f32[7] parameter(0)  ROOT y = (f32[7], u32[5]) custom-call(x),
      custom_call_target="AwsNeuronCustomOp", backend_config="{config}" }}"""
    x = np.arange(7, dtype=np.float32)
    assert opentrn.compile(hlo).run({"input0": x})["output0"].tolist() == x[::-1].tolist()


@pytest.mark.parametrize(
    "target, config", [("OpentrnOperator", "reverse@{}"), ("AwsNeuronCustomOp", "name=reverse;path={};")]
)
def test_the_compile_cache_does_not_hide_a_changed_library(folder, tmp_path, monkeypatch, target, config):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "own.elf"
    hlo = f"""e {{ x = f32[7] parameter(0)  ROOT y = (f32[7], u32[5]) custom-call(x),
      custom_call_target="{target}", backend_config="{config.format(path)}" }}"""
    path.write_bytes((folder / "test.elf").read_bytes())
    _native.build_graph("m", hlo.encode(), _native.Flags(), (1, 1))
    path.write_bytes(b"no library")
    with pytest.raises(opentrn.InputError):
        _native.build_graph("m", hlo.encode(), _native.Flags(), (1, 1))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_jax_graphs_compute_around_operators(library, target):
    def model(boxes, logits, threshold):
        outputs = [((8, 10), "int32"), ((8,), "int32")]
        kept, counts = library["nms"](boxes, logits.T * 2, threshold, outputs=outputs)
        turn = lambda _, x: library["reverse"](x + np.arange(8, dtype=np.int32), outputs=x)  # noqa: E731
        histogram = library["histogram"](logits[1:], np.float32([0, 0.25, 0.5, 1]), outputs=((128, 3), "int32"))
        return kept + 1, jax.lax.fori_loop(0, counts[0], turn, counts), histogram.sum(0)

    boxes, scores, threshold = gpsimd.nms_problem(8, 129)
    hlo = jax.jit(model).lower(boxes, scores.T, threshold).as_text(dialect="hlo")
    compiled = opentrn.compile(hlo, target=target)
    kept, counts = gpsimd.nms(boxes, scores, threshold, 10)
    for _ in range(counts[0]):
        counts = (counts + np.arange(8))[::-1]
    expected = [kept + 1, counts, np.histogram(scores[:, 1:], np.float32([0, 0.25, 0.5, 1]))[0]]
    for seed in None, 1:
        np.testing.assert_equal(list(compiled.run([boxes, scores.T, threshold], schedule_seed=seed).values()), expected)


def test_the_example_graph_runs_from_the_command_line(library, tmp_path):
    library.save(tmp_path / "histogram.elf")
    command = [*harness.COMMAND, "run", EXAMPLES / "operators/histogram.hlo", "--random-inputs", "-o", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npz")["output0"].sum(1).tolist() == [1000] * 8


def test_mistakes_are_explained(folder, library):
    good = graph(folder, "reverse", "f32[4]", "f32[4]")
    for text, cause in [
        (good.replace("test.elf", "absent.elf"), "absent.elf.* cannot be read"),
        (good.replace("/test.elf", ""), "not a file"),
        (good.replace("test.elf", "test.c"), "not an ELF file"),
        (good.replace("reverse@", "nothing@"), 'no operator "nothing", only'),
        (good.replace("reverse@", "reverse="), "must be NAME@PATH"),
        (good.replace("f32[4]", "f32[1,1,1,1,70000]"), "or 4 of any size"),
    ]:
        with pytest.raises(opentrn.InputError, match=cause):
            opentrn.compile(text)
    with pytest.raises(opentrn.ProgramError, match="nms.c:.* requires call->input_count == 3"):
        library["nms"](normal(4), outputs=SEEN)
    with pytest.raises(opentrn.InputError, match="cannot take float64"):
        library["reverse"](np.zeros(3), outputs=SEEN)
    with pytest.raises(opentrn.InputError, match="pair of shape and type"):
        library["reverse"](normal(3), outputs=(3,))
    with pytest.raises(opentrn.InputError, match="test.c: it is not an ELF file"):
        opentrn.operators.load(folder / "test.c")


def test_nki_passes_tiles_hbm_and_strided_views(library):
    reverse = library["reverse"]

    @nki.jit
    def kernel(x):
        tile, turned = (nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf) for _ in range(2))
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        seen = nl.ndarray((5,), nl.uint32, buffer=nl.shared_hbm)
        nisa.dma_copy(dst=tile, src=x)
        nki_call(reverse, [turned, seen], tile)
        nki_call(reverse, turned[:, ::2], x[:, 1::2])
        nisa.tensor_tensor(dst=turned, data1=turned, data2=tile, op=nl.add)
        nki_call(reverse, out, turned)
        return out, seen

    x = normal(37, 130)
    expected = x[::-1, ::-1].copy()
    expected[:, ::2] = x[:, 1::2][::-1, ::-1]
    got, seen = kernel(x)
    assert_bits(got, (expected + x)[::-1, ::-1])
    assert seen.tolist() == [10, x.size, 37, 130, 37]

    @nki.jit
    def in_psum(x):
        nki_call(reverse, nl.ndarray(x.shape, x.dtype, buffer=nl.psum), x)

    with pytest.raises(opentrn.InputError, match="PSUM, which GpSimd cannot reach"):
        in_psum(x)


def test_check_sees_what_the_cores_touch(folder, tmp_path):
    def findings(name, given, result, status):
        (tmp_path / "graph.hlo").write_text(graph(folder, name, given, result))
        return json.loads(harness.opentrn("check", tmp_path / "graph.hlo", "--json", status=status).stdout)["findings"]

    assert findings("reverse", "u8[5,127]", "u8[5,127]", 0) == []
    races = findings("racy_sum", "s32[64]", "s32[1]", 1)
    assert {(each["kind"], each["bytes"]["tensor"], *each["bytes"]["range"]) for each in races} == {
        ("race", "output0", 0, 4)
    }
    assert races[0]["message"] == 'GpSimd cores 0 and 1 race in the operator "racy_sum"'
    assert re.match(r"GpSimd core 0 writes at 0x\w+ <opentrn_operator_racy_sum\+\w+>: s32i", races[0]["notes"][0])
    # With one element, one core has all the work.
    assert findings("racy_sum", "s32[1]", "s32[1]", 0) == []
    assert [each["kind"] for each in findings("version", "s32[1]", "s32[2]", 0)] == ["uninitialized"]


def test_check_orders_an_operator_against_other_engines(library, tmp_path):
    x = normal(37, 129)
    library.save(tmp_path / "library.elf")
    path = gpsimd.through_sbuf(tmp_path / "library.elf", x)
    harness.opentrn("check", path)
    path.write_text(path.read_text().replace("payloads=2 wait=s8>=16", "payloads=2"))
    findings = json.loads(harness.opentrn("check", path, "--json", status=1).stdout)["findings"]
    [race] = [finding for finding in findings if finding["severity"] == "error"]
    assert (race["kind"], race["bytes"]["partitions"], race["bytes"]["range"]) == ("race", [3, 40], [0x100, 0x304])


def test_profile_charges_the_busiest_core(folder):
    def times(count):
        model = opentrn.compile(graph(folder, "racy_sum", f"s32[{count}]", "s32[1]"), target="trn1")
        inputs = [np.ones(count, np.int32)]
        return model.profile(inputs).total_ns, model.run(inputs).report["gpsimd"]["instructions"]

    (short, few), (long, many) = times(8), times(80000)
    assert long - short == pytest.approx((many - few) / 8 / 1.4, rel=0.15)


def test_libnrt_replaces_operators_by_name(folder, capfd):
    def set_images(iram, dram=b""):
        keep = [ctypes.create_string_buffer(each, len(each) + 1) for each in (iram, dram)]
        fields = [ctypes.addressof(keep[0]), len(iram), ctypes.addressof(keep[1]), len(dram)]
        return nrt.set_pool_eng_ucode((ctypes.c_size_t * 4)(*fields))

    neff = opentrn.compile(graph(folder, "version", "s32[1]", "s32[1]")).neff
    other = opentrn.operators.build(folder / "test.c", flags=["-DVERSION=2"], cores=1).elf

    def version():
        with libnrt.session():
            assert set_images(other) == "FAILURE"
            x, y = (libnrt.tensor(np.zeros(1, np.int32)) for _ in range(2))
            libnrt.ok(nrt.execute(libnrt.load(neff), libnrt.tensor_set(input0=x), libnrt.tensor_set(output0=y)))
            return libnrt.read(y, np.int32)[0]

    try:
        assert (set_images(other), version()) == ("SUCCESS", 2)
        assert set_images(other[:100]) == set_images(other, b"data") == set_images(bytes(1 << 20)) == "INVALID"
        assert "cut short" in capfd.readouterr().err
        assert set_images(bytes(64), bytes(64)) == "SUCCESS"
        with libnrt.session():
            libnrt.ok(nrt.execute(*libnrt.adder()[0]))
            assert nrt.load(neff, len(neff), 0, -1, ctypes.byref(ctypes.c_void_p())) == "INVALID"
        assert "`custom_call` would run on the firmware" in capfd.readouterr().err
    finally:
        assert set_images(b"") == "SUCCESS"
    assert version() == 1

"""Functions, as the vendor's compiler makes of a model's repeated layers."""

import json

import numpy as np
import pytest
from harness import opentrn

ENGINES = ("pe", "act", "pool", "dve", "sp")
LAYERS = 3
ROWS = "[64,128:64]"
X, W = "SB(0,0x4000)[64,128:0x40000]", "SB(0,0x5000)[64,128:0x40000]"
X_TILE, W_TILE = "sbuf(0,0x4000)[16]", "sbuf(0,0x5000)[16]"
LAYER = (
    f"tensor_tensor op=subtract dst={X_TILE} dst_type=f32 src0={W_TILE} src0_type=f32 src1={X_TILE} src1_type=f32"
    " partitions=128 wait=s8>=16 update=s3++"
)


def program(calls=LAYERS, reset=1, by_table=False, layer=LAYER, returns=ENGINES):
    """`first` loads x, each call of `layer` makes x = w - x with a w of its own, and `last` stores x."""
    lines = ["opentrn-asm 1", "target trn2", "input x float32[128,16]"]
    lines += [f"input w{n} float32[128,16]" for n in range(LAYERS)]
    lines += ["output y float32[128,16]"]
    lines += [f"variable table{n} dge-table id={20 + n} list=[w{n}]" for n in range(LAYERS)]
    lines += ["queue io", "queue spill semaphores=[s9] instances=[spill_0]"]
    lines += ["block io 0 semaphore=s8 function_start=first", f"copy from=x(0){ROWS} to={X}"]
    for n in range(LAYERS):
        lines += ["block io 0 semaphore=s8 function_start=layer", f"copy from=w{n}(0){ROWS} to={W}"]
    lines += ["block spill_0 0 semaphore=s9 function_start=last", f"copy from={X} to=y(0){ROWS}"]
    load = "trigger queue=io block=0"
    dge = "dma dst=var(SB,0x5000) dst_run=64 dst_loops=[128:0x40000] src=table(0,0) src_run=64 src_loops=[128:64]"
    bodies = {
        "first": ({"sp": [load]}, "s8>=16"),
        "layer": ({"sp": [f"{dge} semaphore=8 increment=16" if by_table else load], "dve": [layer]}, "s3>=1"),
        "last": ({"sp": ["swap_queues queue=spill_0 reset_semaphores=1", "trigger queue=spill_0"]}, "s9>=16"),
    }
    for engine in ENGINES:
        lines += [f"engine {engine}", "function_call name=first"]
        lines += [f"function_call name=layer arguments={(20 + n) * by_table}" for n in range(calls)]
        lines += ["function_call name=last"]
        for name, (body, done) in bodies.items():
            lines += [f"function_begin name={name} reset_semaphores={reset}", *body.get(engine, [])]
            lines += [f"function_return wait={done}"] * (engine in returns)
    return "\n".join(lines)


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal((128, 16), np.float32) for name in ["x", *(f"w{n}" for n in range(LAYERS))]}
    np.savez(tmp_path / "in.npz", **tensors)
    expected = tensors["x"]
    for n in range(LAYERS):
        expected = tensors[f"w{n}"] - expected

    def write(**options):
        (tmp_path / "p.tasm").write_text(program(**options))
        return tmp_path / "p.tasm"

    def assert_runs(file, *options):
        opentrn("run", file, "-i", tmp_path / "in.npz", "-o", tmp_path / "y.npy", *options)
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)

    return write, assert_runs


@pytest.mark.parametrize("by_table", [False, True])
def test_each_call_has_its_own_tensors_and_counts_from_zero(files, by_table):
    write, assert_runs = files
    file = write(by_table=by_table)
    assert_runs(file)
    for seed in range(5):
        assert_runs(file, "--schedule-seed", seed)
    assert json.loads(opentrn("check", file, "--json").stdout)["findings"] == []


def test_the_order_of_the_calls_blocks_survives_a_neff_and_its_listing(files, tmp_path):
    write, assert_runs = files
    opentrn("asm", write(), "--output", tmp_path / "p.neff")
    assert_runs(tmp_path / "p.neff")
    opentrn("disasm", tmp_path / "p.neff", "--output", tmp_path / "listing")
    assert_runs(tmp_path / "listing")


@pytest.mark.parametrize("flaw", [{"reset": 0}, {"layer": LAYER.replace(" wait=s8>=16", "")}])
def test_check_finds_a_wait_that_an_earlier_call_satisfies_or_that_is_missing(files, flaw):
    assert "error[race]" in opentrn("check", files[0](**flaw), status=1).stdout


def test_each_call_takes_modelled_time(files):
    times = [json.loads(opentrn("profile", files[0](calls=n), "--json").stdout)["total_ns"] for n in (1, 2, 3)]
    assert times[1] - times[0] > 1000, "a call waits for its DMA"
    assert times[2] - times[1] == pytest.approx(times[1] - times[0], rel=0.01)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"calls": LAYERS + 1}, "blocks for 3 calls"),
        ({"returns": ENGINES[1:]}, "has no return"),
        ({"layer": "function_call name=layer"}, "cannot call itself"),
        ({"layer": "function_call name=other"}, 'no function "other"'),
        ({"layer": "swap_queues queue=other"}, 'no queue "other"'),
    ],
)
def test_a_broken_program_is_at_fault(files, flaw, message):
    assert message in opentrn("run", files[0](**flaw), "--random-inputs", status=1).stderr


def on_every_engine(*lines):
    return "\n".join(["opentrn-asm 1", "target trn2", *(f"engine {name}\n" + "\n".join(lines) for name in ENGINES)])


def run_text(tmp_path, text, *options, status=0):
    (tmp_path / "p.tasm").write_text(text)
    return opentrn("run", tmp_path / "p.tasm", "--random-inputs", *options, status=status).stderr


def test_the_last_function_needs_a_return_too_unless_it_exits(tmp_path):
    lines = ["function_call name=f", "nop", "function_begin name=f", "nop"]
    assert "has no return" in run_text(tmp_path, on_every_engine(*lines), status=1)
    run_text(tmp_path, on_every_engine(*lines, "runtime action=exit"))


def test_a_label_belongs_to_its_function(tmp_path):
    skip = "branch test=eq dtype=i32 src0=r1 target=1"
    first = ["function_call name=g", "function_begin name=f", "label id=1", "nop wait=s5>=1", "function_return"]
    run_text(tmp_path, on_every_engine(*first, "function_begin name=g", skip, "label id=1", "function_return"))
    text = on_every_engine(*first, "function_begin name=g", skip, "function_return")
    assert "this function has no label 1" in run_text(tmp_path, text, status=1)


@pytest.mark.parametrize("seed", range(3))
def test_the_engines_must_agree_on_resetting_the_semaphores(tmp_path, seed):
    text = program().replace("name=layer reset_semaphores=1", "name=layer", 1)
    assert "only some of the engines" in run_text(tmp_path, text, "--schedule-seed", seed, status=1)


def test_a_swap_can_reset_its_queues_semaphores(tmp_path):
    def two_copies(reset):
        lines = ["opentrn-asm 1", "target trn2", "input x float32[128,16]", "output y float32[128,16]"]
        lines += ["queue spill semaphores=[s9] instances=[there,back]"]
        lines += ["block there 0 semaphore=s9", f"copy from=x(0){ROWS} to={X}"]
        lines += ["block back 0 semaphore=s9", f"copy from={X} to=y(0){ROWS}", "engine sp"]
        for queue in ("there", "back"):
            lines += [
                f"swap_queues queue={queue} reset_semaphores={reset}",
                f"trigger queue={queue}",
                "nop wait=s9==16",
            ]
        return "\n".join(lines)

    assert "no engine can go on" in run_text(tmp_path, two_copies(reset=0), status=1)
    run_text(tmp_path, two_copies(reset=1))
    assert json.loads(opentrn("check", tmp_path / "p.tasm", "--json").stdout)["findings"] == []
    assert json.loads(opentrn("profile", tmp_path / "p.tasm", "--json").stdout)["total_ns"] > 2000, (
        "each DMA is awaited"
    )

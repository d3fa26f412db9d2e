"""HLO with collectives, compiled and run on several ranks, against NumPy and XLA."""

import json
import re

import numpy as np
import pytest
from graphs_on_ranks import assert_both_give, on_xla, run
from harness import EXAMPLES, opentrn
from workbench import assert_bits, normal, random_bits


def block_inputs():
    """The whole block's, and each of four ranks'."""
    shapes = {"x": (128, 256), "wo": (4, 64, 256), "up": (256, 1024), "down": (1024, 256)}
    shapes |= dict.fromkeys(["wq", "wk", "wv"], (256, 4, 64))
    whole = {name: normal(*shape, seed=n) / (16 if n else 1) for n, (name, shape) in enumerate(shapes.items())}
    axes = {"wq": 1, "wk": 1, "wv": 1, "wo": 0, "up": 1, "down": 0}
    return whole, [whole | {name: np.split(whole[name], 4, axis)[r] for name, axis in axes.items()} for r in range(4)]


def block_in_numpy(x, wq, wk, wv, wo, up, down):
    def normed(x):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)

    x = x.astype(np.float64)
    q, k, v = (np.tensordot(normed(x), w, 1).transpose(1, 0, 2) for w in (wq, wk, wv))
    weights = np.tril(np.exp(q @ k.transpose(0, 2, 1) / 8))
    x = x + (weights / weights.sum(2, keepdims=True) @ v @ wo).sum(0)
    wide = normed(x) @ up
    return x + wide / (1 + np.exp(-wide)) @ down


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    folder, (whole, shards) = tmp_path_factory.mktemp("block"), block_inputs()
    opentrn("compile", EXAMPLES / "tensor_parallel_block.hlo", "--output", folder / "block.neff")
    return folder / "block.neff", whole, shards, run(folder, folder / "block.neff", shards)


def test_a_tensor_parallel_block_matches_one_rank(tmp_path, block):
    _, whole, _, results = block
    [alone] = run(tmp_path, EXAMPLES / "transformer_block.hlo", [whole])
    for result in results:
        assert_bits(result["y"], results[0]["y"])
    np.testing.assert_allclose(results[0]["y"], alone["y"], atol=2e-5)
    np.testing.assert_allclose(results[0]["y"], block_in_numpy(**whole), atol=2e-4)


@pytest.mark.parametrize("transport", ["mpich", "openmpi", "tcp"])
def test_the_block_gives_the_same_bits_between_processes(tmp_path, block, transport):
    neff, _, shards, expected = block
    for result in run(tmp_path, neff, shards, transport):
        assert_bits(result["y"], expected[0]["y"])


GRAPH = """HloModule everything, replica_count=2, num_partitions=3
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
add_words { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
times { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] multiply(a, b) }
any { a = pred[] parameter(0)  b = pred[] parameter(1)  ROOT c = pred[] or(a, b) }
more { s = (s32[], f32[5,6]) parameter(0)  n = s32[] get-tuple-element(s), index=0  k = s32[] constant(70)
  ROOT c = pred[] compare(n, k), direction=LT }
turn { s = (s32[], f32[5,6]) parameter(0)  n = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
  x = f32[5,6] get-tuple-element(s), index=1  m = s32[] add(n, one)
  y = f32[5,6] collective-permute(x), channel_id=9, source_target_pairs={{0,1},{1,2},{2,0}}
  ROOT t = (s32[], f32[5,6]) tuple(m, y) }
ENTRY e {
  x = f32[5,6] parameter(0)
  n = s32[6] parameter(1)
  one = f32[] constant(1)
  zero = s32[] constant(0)
  zeros = s32[6] broadcast(zero), dimensions={}
  positive = pred[6] compare(n, zeros), direction=GT
  t = f32[6,5] transpose(x), dimensions={1,0}
  y = f32[5,6] negate(x)
  r0 = u32[] replica-id()
  r1 = u32[] partition-id()
  r2 = f32[] all-reduce(one), channel_id=1, replica_groups={{0,1}}, to_apply=add
  r3 = s32[6] all-reduce(n), replica_groups={}, to_apply=add_words
  r4 = s32[6] all-reduce(n), channel_id=2, replica_groups={{0,2,4},{5,3,1}}, use_global_device_ids=true, to_apply=times
  r5 = pred[6] all-reduce(positive), replica_groups={{0,1}}, to_apply=any
  r6 = f32[5,18] all-gather(x), channel_id=3, replica_groups={{0,2,4},{5,3,1}},
    use_global_device_ids=true, dimensions={1}
  r7 = f32[36,5] all-gather(t), channel_id=4, replica_groups={{1,0}}, dimensions={0}
  r8 = f32[5,3] reduce-scatter(x), replica_groups={{1,0}}, dimensions={1}, to_apply=add
  r9 = s32[3] reduce-scatter(n), replica_groups={{0,1}}, dimensions={0}, to_apply=times
  both = (f32[5,6], f32[5,6]) all-to-all(x, y), replica_groups={{0,1}}
  r10 = f32[5,6] get-tuple-element(both), index=0
  r11 = f32[5,6] get-tuple-element(both), index=1
  r12 = f32[5,6] all-to-all(x), channel_id=5, replica_groups={{2,0,1}}, dimensions={1}
  r13 = f32[6,5] collective-permute(t), channel_id=6, source_target_pairs={{0,2},{2,1}}
  start = (s32[], f32[5,6]) tuple(zero, x)
  end = (s32[], f32[5,6]) while(start), condition=more, body=turn
  r14 = f32[5,6] get-tuple-element(end), index=1
  ROOT all = (u32[], u32[], f32[], s32[6], s32[6], pred[6], f32[5,18], f32[36,5], f32[5,3], s32[3], f32[5,6], f32[5,6],
    f32[5,6], f32[6,5], f32[5,6]) tuple(r0, r1, r2, r3, r4, r5, r6, r7, r8, r9, r10, r11, r12, r13, r14)
}
"""


def test_every_collective_and_every_kind_of_group_against_xla(tmp_path):
    inputs = [{"input0": normal(5, 6, seed=rank), "input1": random_bits(np.int32, 6, seed=rank)} for rank in range(6)]
    expected = on_xla(tmp_path, GRAPH, inputs, replicas=2)
    assert len(expected[0]) == 15
    assert_both_give(tmp_path, GRAPH, inputs, expected)


def test_a_graph_without_groups_runs_on_any_number_of_ranks(tmp_path):
    (tmp_path / "sum.hlo").write_text(
        """words { a = u32[] parameter(0)  b = u32[] parameter(1)  ROOT c = u32[] add(a, b) }
        ENTRY e { id = u32[] replica-id()  ROOT sum = u32[] all-reduce(id), replica_groups={}, to_apply=words }"""
    )
    for ranks in (1, 64):
        report = tmp_path / "report.json"
        opentrn("run", tmp_path / "sum.hlo", "--ranks", ranks, "-o", tmp_path / "{rank}.npz", "--report", report)
        assert np.load(tmp_path / f"{ranks - 1}.npz")["output0"].item() == sum(range(ranks))
        assert json.loads(report.read_text())["collectives"]["ranks"] == ranks


@pytest.mark.parametrize(
    ("header", "operation", "message"),
    [
        ("", "collective-permute(x), source_target_pairs={{0,1},{2,1}}", "name 1 twice"),
        ("", "all-to-all(x), replica_groups={{0,1},{1,2}}, dimensions={0}", "name 1 twice"),
        ("", "all-to-all(x), replica_groups={{0,1},{}}, dimensions={0}", "a group is empty"),
        ("", "all-to-all(x), replica_groups={{0,1},{2,3,4}}, dimensions={0}", "4 does not split evenly among 3"),
        ("", "all-to-all(x), replica_groups={{0,1}}", "need groups of 1 ranks"),
        (", replica_count=2", "all-to-all(x), replica_groups={{0,2}}, dimensions={0}", "the numbers end at 1"),
    ],
)
def test_wrong_groups_are_bad_input(tmp_path, header, operation, message):
    graph = f"HloModule m{header}\nENTRY e {{ x = f32[4] parameter(0)  ROOT y = f32[4] {operation} }}"
    (tmp_path / "x.hlo").write_text(graph)
    assert message in opentrn("compile", tmp_path / "x.hlo", "--output", tmp_path / "x.neff", status=2).stderr


def test_a_collective_has_the_form_of_the_vendors(tmp_path):
    """In the vendor's Llama, an all-reduce is these two slots on the GpSimd Engine, between scratch variables."""
    (tmp_path / "sum.hlo").write_text(
        """sum { a = f16[] parameter(0)  b = f16[] parameter(1)  ROOT c = f16[] add(a, b) }
        ENTRY e { x = f16[8,64] parameter(0)  ROOT y = f16[8,64] all-reduce(x), replica_groups={{0,1}}, to_apply=sum
        }"""
    )
    listing = opentrn("disasm", tmp_path / "sum.hlo", "--target", "trn1").stdout
    pool = listing.split("engine pool")[1].split("engine ")[0]
    first = r"collective2 kind=all_reduce op=add dtype=f16 src0=var\((\w+),0x0\) src0_loops=\[512\] .*update=s\d+\+\+"
    operands = re.search(first + r"\s+collective_extension dst=var\((\w+),0x0\) dst_loops=\[512\]\n", pool).groups()
    assert all(f"variable {name} virtual" in listing for name in operands)
    assert "replica_groups [[[0,1]]]" in listing

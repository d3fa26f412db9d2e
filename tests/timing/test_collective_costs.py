"""Modelled times of collectives, against the textbook formula of each algorithm with the manual's rates."""

import json

import pytest
from harness import EXAMPLES, opentrn

HOP_NS, NETWORK_HOP_NS = 1500, 15_000
# Of trn2, in bytes a nanosecond for a rank of one core.
LINK, NETWORK, MEMORY = 1024 / 8, 400 / 128, 368


def profile(folder, ranks, size, *options):
    path = folder / "sum.tasm"
    path.write_text((EXAMPLES / "all_reduce.tasm").read_text().replace("1024", str(size // 4)))
    return json.loads(opentrn("profile", path, "--json", "--ranks", ranks, *options).stdout)


def halves(ranks, size):
    return size * (ranks - 1) / ranks


@pytest.mark.parametrize(
    ("ranks", "size", "options", "algorithm", "each_way"),
    [
        (8, 1 << 16, [], "mesh", lambda size: HOP_NS + halves(8, size) / MEMORY),
        (64, 1 << 26, ["--algorithm", "ring"], "ring", lambda size: 63 * HOP_NS + halves(64, size) / LINK),
        (64, 1 << 24, [], "rdh", lambda size: 4 * HOP_NS + halves(8, size) / MEMORY + halves(8, size / 8) / LINK),
        (64, 1 << 26, [], "kangaring", lambda size: 32 * HOP_NS + halves(32, size) / LINK),
        (1024, 1 << 26, ["--ranks-per-node", 1], "rdh", lambda size: 10 * NETWORK_HOP_NS + size / NETWORK),
        (
            1024,
            1 << 24,
            [],
            "hierarchical",
            lambda size: (
                (5 * HOP_NS + halves(8, size) / MEMORY + halves(16, size / 8) / LINK)
                + (NETWORK_HOP_NS + 2 * halves(8, size / 128) / NETWORK)
            ),
        ),
    ],
)
def test_an_all_reduce_costs_its_hops_and_its_bytes(tmp_path, ranks, size, options, algorithm, each_way):
    figures = profile(tmp_path, ranks, size, *options)
    [priced] = figures["collectives"]
    assert (priced["algorithm"], priced["ranks"], priced["bytes"], priced["count"]) == (algorithm, ranks, size, 1)
    assert priced["each_ns"] == pytest.approx(2 * each_way(size), rel=0.03)
    assert priced["each_ns"] < figures["total_ns"] < priced["each_ns"] + 5000


def test_a_compiled_block_shows_its_collectives():
    text = opentrn("profile", EXAMPLES / "tensor_parallel_block.hlo").stdout
    assert "2 x " in text and "all-reduce of 128 KiB among 4 ranks, by mesh" in text

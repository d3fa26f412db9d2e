"""Every kind of collective under every algorithm, against NumPy. Sums follow the order that the manual gives."""

import functools
import json

import ml_dtypes
import numpy as np
import pytest
from harness import EXAMPLES, opentrn
from ranks import Program
from workbench import BF16, assert_bits, normal, random_bits

RANKS_PER_CHIP = 8
OPERATIONS = {"add": np.add, "max": np.maximum, "min": np.minimum}


def fold(op, terms):
    wide = terms[0].dtype if terms[0].dtype.kind in "iu" else np.float32
    with np.errstate(all="ignore"):
        return functools.reduce(OPERATIONS[op], [term.astype(wide) for term in terms]).astype(terms[0].dtype)


def rows(group, home):
    found = {}
    for rank in group:
        found.setdefault(home(rank), []).append(rank)
    return list(found.values()) if len({len(row) for row in found.values()}) == 1 else None


def reduced(algorithm, op, values, group, owner, per_node):
    """`values` has each rank's part of the chunk that belongs to the rank at place `owner`."""
    if algorithm in ("ring", "kangaring"):
        width = 1 if algorithm == "ring" else 2
        turn = [values[rank] for rank in np.roll(group, -(owner // width + 1) * width)]
        total = fold(op, turn[:width])
        for at in range(width, len(turn), width):
            total = fold(op, [total, *turn[at : at + width]])
        return total
    if algorithm == "hierarchical":
        nodes = rows(group, lambda rank: rank // per_node)
        return fold(op, [reduced("mesh", op, values, node, 0, per_node) for node in nodes])
    chips = rows(group, lambda rank: (rank // per_node, rank % per_node // RANKS_PER_CHIP))
    partial = [fold(op, [values[rank] for rank in chip]) for chip in chips or [[rank] for rank in group]]
    while algorithm == "rdh" and len(partial) > 1:
        half = len(partial) // 2
        partial = [fold(op, pair) for pair in zip(partial[:half], partial[half:], strict=True)]
    return fold(op, partial)


def data(dtype, count, ranks):
    make = (
        functools.partial(random_bits, dtype)
        if np.dtype(dtype).kind in "iu"
        else functools.partial(normal, dtype=dtype)
    )
    return [make(count, seed=1000 * count + rank) for rank in range(ranks)]


def staged_cases(program, groups, algorithm, per_node):
    """Adds all-reduces, reduce-scatters and all-gathers, and returns what each rank must get."""
    size, expected = len(groups[0]), {}
    program.head.append(f"replica_groups {json.dumps([groups])}")

    def chunks(op, arrays, group):
        parts = {rank: np.array_split(arrays[rank], size) for rank in group}
        at = [{rank: parts[rank][n] for rank in group} for n in range(size)]
        return [reduced(algorithm, op, at[n], group, n, per_node) for n in range(size)]

    sums = [(np.float32, "add", 4097), (BF16, "add", 129), (np.int32, "add", 5), (np.uint8, "max", 127)]
    if size < 64:
        sums += [
            (np.float16, "min", 1),
            (np.uint64, "max", 9),
            (ml_dtypes.float8_e5m2, "add", 33),
            (np.float32, "add", 0),
        ]
    for dtype, op, count in sums:
        arrays = data(dtype, count, program.ranks)
        wholes = [np.concatenate(chunks(op, arrays, group)) for group in groups]
        name = program.collective("all_reduce", arrays, count, op)
        expected[name] = {rank: whole for group, whole in zip(groups, wholes, strict=True) for rank in group}
    for dtype, count in [(BF16, 5), (np.float32, 129)]:
        arrays = data(dtype, count * size, program.ranks)
        name = program.collective("reduce_scatter", arrays, count, "add")
        expected[name] = {r: c for group in groups for r, c in zip(group, chunks("add", arrays, group), strict=True)}
        arrays = data(dtype, count, program.ranks)
        name = program.collective("all_gather", arrays, count * size)
        expected[name] = {rank: np.concatenate([arrays[r] for r in group]) for group in groups for rank in group}
    return expected


def direct_cases(program, groups):
    """Adds the kinds that only mesh serves."""
    size, ranks, expected = len(groups[0]), program.ranks, {}
    place = {rank: (group, n) for group in groups for n, rank in enumerate(group)}
    x, other = data(np.int16, 5 * size, ranks), data(np.int16, 5 * size + 1, ranks)
    other = [each[1:] for each in other]
    name = program.collective("all_to_all", x, 5 * size)
    expected[name] = {r: np.concatenate([x[s][5 * n : 5 * n + 5] for s in group]) for r, (group, n) in place.items()}
    name = program.collective("permute_implicit", x, 5 * size)
    expected[name] = {rank: x[group[n - 1]] for rank, (group, n) in place.items()}
    more = f"src1=var({program.input(other)},0) src1_loops=[{5 * size}]"
    name = program.collective("permute_reduce_implicit", x, 5 * size, "max", more=more)
    expected[name] = {rank: np.maximum(x[group[n - 1]], other[group[n - 1]]) for rank, (group, n) in place.items()}

    sources = {target: (3 * target + 1) % ranks for target in range(ranks) if target % 4 != 1}
    program.head.append(f"src_target_pairs {json.dumps([[[s, t] for t, s in sources.items()]])}")
    name = program.collective("permute", x, 5 * size)
    expected[name] = {rank: x[sources[rank]] if rank in sources else 0 * x[0] for rank in range(ranks)}

    # Rank r sends place n the (r + n) % 5 elements from its nth, and they land in a slot of 7.
    rows_of = [[[(r + n) % 5 for n in range(size)], range(size), [0] * size] for r in range(ranks)]
    counts = program.input([np.array(each, np.uint32) for each in rows_of])
    name = program.collective("all_to_all_v", x, 7 * size, more=f"src1=var({counts},0) src1_loops=[{3 * size}]")
    slots = {r: [x[s][n : n + (s + n) % 5] for s in group] for r, (group, n) in place.items()}
    padded = {r: [np.pad(s, (0, 7 - s.size), constant_values=-1) for s in each] for r, each in slots.items()}
    expected[name] = {r: np.concatenate(each) for r, each in padded.items()}
    return expected


def assert_results(got, expected):
    for name, by_rank in expected.items():
        assert len(by_rank) == len(got[name])
        for rank, value in by_rank.items():
            assert_bits(got[name][rank], value)


def serves(algorithm, size):
    return {"kangaring": size % 2 == 0, "rdh": size & (size - 1) == 0, "hierarchical": size > 1}.get(algorithm, True)


GROUPS = {str(size): [list(range(size))] for size in (1, 2, 3, 5, 8, 64)} | {
    "interleaved": [list(range(start, 24, 3)) for start in range(3)],
    "shuffled": [[9, 2, 11, 4, 0, 7], [10, 1, 3, 8, 6, 5]],
}
RANKS_PER_NODE = {"2": 1, "3": 1, "5": 1, "8": 2, "64": 16, "interleaved": 12, "shuffled": 6}
ALGORITHMS = ["ring", "mesh", "kangaring", "rdh", "hierarchical"]


@pytest.mark.parametrize(
    ("layout", "algorithm"), [(name, a) for name in GROUPS for a in ALGORITHMS if serves(a, len(GROUPS[name][0]))]
)
def test_each_algorithm_sums_in_its_documented_order(tmp_path, layout, algorithm):
    groups, per_node = GROUPS[layout], RANKS_PER_NODE[layout] if algorithm == "hierarchical" else 128
    program = Program(tmp_path, sum(map(len, groups)))
    expected = staged_cases(program, groups, algorithm, per_node)
    if algorithm == "mesh":
        expected |= direct_cases(program, groups)
    got = program.run("--algorithm", algorithm, "--ranks-per-node", per_node, "--report", tmp_path / "report.json")
    assert_results(got, expected)
    report = json.loads((tmp_path / "report.json").read_text())
    assert {each["algorithm"] for each in report["collectives"]["executed"]} == {algorithm}
    assert (report["transport"]["executed"], report["fallbacks"]) == ("threads", [])
    # Whatever the order, the sum is near the exact one.
    exact = np.sum([program.inputs["x0"][rank].astype(np.float64) for rank in groups[0]], axis=0)
    np.testing.assert_allclose(got["y0"][groups[0][0]], exact, atol=2e-5)


@pytest.mark.parametrize("seed", range(6))
def test_random_groups(tmp_path, seed):
    random = np.random.default_rng(seed)
    algorithm = ALGORITHMS[seed % 4]
    size = int(random.choice([size for size in range(2, 11) if serves(algorithm, size)]))
    groups = random.permutation(size * int(random.integers(2, 4))).reshape(-1, size).tolist()
    program, per_node = Program(tmp_path, size * len(groups)), int(random.integers(1, 12))
    expected = staged_cases(program, groups, algorithm, per_node) | direct_cases(program, groups)
    assert_results(program.run("--algorithm", algorithm, "--ranks-per-node", per_node), expected)


@pytest.mark.parametrize(
    ("transport", "layout", "algorithm"),
    [("tcp", "8", algorithm) for algorithm in ALGORITHMS]
    + [("tcp", "1", "mesh"), ("tcp", "5", "ring"), ("openmpi", "3", "ring"), ("openmpi", "8", "kangaring")]
    + [("mpich", "1", "ring"), ("mpich", "5", "mesh"), ("mpich", "8", "rdh"), ("mpich", "8", "hierarchical")],
)
def test_every_transport_gives_the_same_bits(tmp_path, transport, layout, algorithm):
    program, per_node = Program(tmp_path, int(layout)), 4 if algorithm != "kangaring" else 8
    expected = staged_cases(program, GROUPS[layout], algorithm, per_node) | direct_cases(program, GROUPS[layout])
    large = program.collective("all_reduce", data(np.float32, 700_001, program.ranks), 700_001, "add")
    options = ["--algorithm", algorithm, "--ranks-per-node", per_node]
    got = program.run(*options, transport=transport)
    on_threads = program.run(*options, "--schedule-seed", 3, "--simd", "portable")
    assert_results(got, expected | {large: dict(enumerate(on_threads[large]))})


@pytest.mark.parametrize(
    ("ranks", "per_node", "mebibytes", "chosen"),
    [(4, 64, 0, "mesh"), (4, 64, 1, "rdh"), (3, 64, 1, "ring"), (2, 2, 57, "ring"), (4, 2, 0, "hierarchical")]
    + [(24, 64, 1, "kangaring"), (32, 1, 0, "rdh"), (17, 1, 0, "ring"), (3, 2, 0, "ring")],
)
def test_the_choice_follows_size_and_placement(tmp_path, ranks, per_node, mebibytes, chosen):
    count, path, report = max(mebibytes << 18, 8), tmp_path / "sum.tasm", tmp_path / "report.json"
    path.write_text((EXAMPLES / "all_reduce.tasm").read_text().replace("1024", str(count)))
    opentrn("run", path, "--random-inputs", "--ranks", ranks, "--ranks-per-node", per_node, "--report", report)
    executed = json.loads(report.read_text())["collectives"]["executed"]
    assert executed == [{"kind": "all-reduce", "algorithm": chosen, "count": 1}]


def test_an_algorithm_that_cannot_serve_falls_back_aloud():
    arguments = ["run", EXAMPLES / "all_reduce.tasm", "--random-inputs", "--ranks", 3, "--algorithm", "RDH"]
    warning = "rdh needs a number of ranks that is a power of two, so the all-reduce of 3 ranks uses mesh"
    assert warning in opentrn(*arguments).stderr


def test_extreme_values(tmp_path):
    top = np.finfo(np.float32).max
    x = [np.float32(row) for row in ([top, np.inf, -0.0, np.nan, 1e-45], [top, -np.inf, -0.0, 1, 1e-45])]
    program = Program(tmp_path, 2)
    names = {op: program.collective("all_reduce", x, 5, op) for op in OPERATIONS}
    got = program.run()
    for op, name in names.items():
        assert_bits(got[name][1], fold(op, x))


def test_the_older_instructions_and_a_ring_of_sends(tmp_path):
    program, x = Program(tmp_path, 3), data(np.int32, 12, 3)
    source = program.input(x)
    names = [program.output(np.int32, count) for count in (12, 7, 4, 3)]
    src, (total, gathered, received, ids) = program.variable(source), map(program.variable, names)
    program.start(f"all_reduce op=add dtype=i32 src={src} dst={total} count=12")
    program.start(f"collective kind=all_reduce op=add dtype=i32 src={total} dst={total} count=12")
    program.start(f"collective kind=all_gather dtype=i32 src={src} src_offset=10 dst={gathered} dst_offset=1 count=2")
    program.lines += ["global_rank dst=r1", "current_rank dst=r2 iteration=1", "current_rank dst=r3 iteration=5"]
    program.lines.append(f"store var={ids} dtype=u32 counts=[3,1] steps=[1,1] data=[1,2,3]")
    for rank in range(3):
        program.lines += [
            f"branch test=ne dtype=u32 src0=r1 value={rank:#x} target={rank}",
            f"send_receive send=1 peer={(rank + 1) % 3} var={src} offset=4 bytes=16",
            f"send_receive peer={(rank - 1) % 3} var={received} bytes=16 update=s8++",
            f"label id={rank}",
        ]
    program.started += 1
    for transport in ("threads", "tcp"):
        got = program.run(transport=transport)
        for rank in range(3):
            expected = [3 * sum(x), [-1, *np.concatenate([each[10:] for each in x])], x[rank - 1][1:5]]
            for name, value in zip(names, [*expected, [rank, (rank - 1) % 3, (rank - 5) % 3]], strict=True):
                assert_bits(got[name][rank], np.int32(value))


@pytest.mark.parametrize(("dimension", "shape"), [(0, (5, 9)), (1, (15, 3))])
def test_an_all_gather_in_sbuf_joins_along_either_loop(tmp_path, dimension, shape):
    program, x = Program(tmp_path, 3), [each.reshape(5, 3) for each in data(np.float32, 15, 3)]
    source, target, (rows, columns) = program.input(x), program.output(np.float32, 45), shape
    program.head += [
        "queue q\nblock q 0 semaphore=s9",
        f"copy from={source}(0)[60] to=SB(0,0x4000)[12,5:0x40000]",
        "block q 1 semaphore=s10",
        f"copy from=SB(0,0x5000)[{4 * columns},{rows}:0x40000] to={target}(0)[180]",
        "engine sp\ntrigger queue=q block=0\ntrigger queue=q block=1 wait=s8>=1\nnop wait=s10>=16",
    ]
    operand = "src0=var(SB,0x4000) src0_loops=[3,5:0x10000]"
    program.start(f"collective2 kind=all_gather dtype=f32 dimension={dimension} {operand} wait=s9>=16")
    program.lines.append(f"collective_extension dst=var(SB,0x5000) dst_loops=[{columns},{rows}:0x10000]")
    assert_bits(program.run()[target][2].reshape(shape), np.concatenate(x, axis=1 - dimension))


def test_two_cores_that_name_one_collective_run_it_once(tmp_path):
    stream = (
        "engine pool\ncollective kind=all_reduce op=add dtype=i32 src=2 dst=2 count=4 update=s8++\nnop wait=s8>=1\n"
    )
    path = tmp_path / "cores.tasm"
    path.write_text(
        f"opentrn-asm 1\ntarget trn2\ninput x int32[4]\noutput y int32[4] alias=x\ncore 0\n{stream}core 1\n{stream}"
    )
    np.savez(tmp_path / "in.npz", x=np.int32([1, 2, 3, 4]))
    opentrn("run", path, "--ranks", 3, "-i", tmp_path / "in.npz", "-o", tmp_path / "{rank}.npz", "--schedule-seed", 1)
    assert np.load(tmp_path / "2.npz")["y"].tolist() == [3, 6, 9, 12]
    # Each core's own semaphore orders what follows after the one transfer.
    path.write_text(path.read_text() + "load var=2 dtype=i32 counts=[1,1] data=[1]\n")
    assert "no errors" in opentrn("check", path, "--ranks", 3).stdout


def test_groups_and_pairs_survive_a_round_trip(tmp_path):
    program = Program(tmp_path, 4)
    program.head.append("replica_groups [[[0,2],[3,1]]]")
    direct_cases(program, [[0, 2], [3, 1]])
    opentrn("asm", program.save(), "--output", tmp_path / "a.neff")
    opentrn("disasm", tmp_path / "a.neff", "--output", tmp_path / "text")
    text = "".join(path.read_text() for path in (tmp_path / "text").glob("*.tasm"))
    assert "replica_groups [[[0,2],[3,1]]]" in text and "src_target_pairs [[[1,0],[3,2],[2,3]]]" in text
    assert "rank 3:" in opentrn("run", tmp_path / "a.neff", "-i", tmp_path / "in{rank}.npz").stdout

"""The sanitizer against brute force: sets of bytes, every interleaving, and runs on different garbage."""

import random

import numpy as np
import opentrn
import pytest

TOP = "opentrn-asm 1\ntarget trn2\n"


def kinds(text):
    return [finding["kind"] for finding in opentrn.load(text.encode()).check()]


def positions(start, loops):
    found = {start}
    for count, step in loops:
        found = {at + n * step for at in found for n in range(count)}
    return found


def strided_tile(rng):
    dtype, size = rng.choice([("u8", 1), ("u16", 2), ("u32", 4)])
    loops = [(rng.choice([1, 2, 3, 5]), rng.choice([1, 2, 3, -2, 7, 32, -65, 0])) for _ in range(rng.randint(1, 3))]
    first, rows = rng.choice([(0, 1), (0, 32), (0, 33), (0, 128), (32, 1), (32, 32)])
    start = 0x4000 + size * rng.randrange(48 // size)
    columns = positions(start, [(size, 1), *((count, step * size) for count, step in loops)])
    pattern = ",".join(f"{count}:{step}" for count, step in loops)
    text = f"memset dst=sbuf({first},{start})[{pattern}] dtype={dtype} partitions={rows}"
    return "", text, {row * 0x40000 + column for row in range(first, first + rows) for column in columns}


def strided_transfer(rng, name, variable, start, steps, reads=False):
    run, start = rng.choice([1, 2, 3, 8, 20]), start + rng.randrange(24)
    loops = [(rng.choice([1, 2, 5]), rng.choice(steps)) for _ in range(rng.randint(1, 3))]
    own = f"{variable}({start})[{run},{','.join(f'{count}:{step}' for count, step in loops)}]"
    length = run * int(np.prod([count for count, _ in loops]))
    sides = f"from={own} to=sink(0)[{length}]" if reads else f"from=x(0)[{length}] to={own}"
    declared = f"queue {name}\nblock {name} 0 semaphore=s8\ncopy {sides}\n"
    return declared, f"trigger queue={name} block=0", positions(start, [(run, 1), *loops])


@pytest.mark.parametrize("memory", ["tiles", "sbuf", "hbm"])
def test_a_race_needs_a_common_byte(memory):
    rng, verdicts = random.Random(memory), []
    for _ in range(150):
        if memory == "hbm":
            # The start lies just below the end of one of the shadow's pages.
            where = ("scratch", 32740, [4, 24, -24, 100, 4096])
            one, other = (
                strided_transfer(rng, "a", *where, reads=rng.random() < 0.5),
                strided_transfer(rng, "b", *where),
            )
        else:
            steps = [4, 24, -24, 130, 0x40000, 0x80000, 0x40004]
            one = strided_tile(rng) if memory == "tiles" else strided_transfer(rng, "a", "SB", 0x4000, steps)
            other = strided_tile(rng)
        text = f"{TOP}input x uint8[4096]\nvariable scratch tmp-buf size=100000\nvariable sink tmp-buf size=4096\n"
        text += f"{one[0]}{other[0]}engine dve\n{one[1]}\nengine pool\n{other[1]}"
        verdicts.append(bool(one[2] & other[2]))
        assert kinds(text) == ["race"] * verdicts[-1], text
    assert 15 < sum(verdicts) < 135


def explore(streams):
    """Whether the two fills can ever be ready at once, and whether the program ends."""
    seen, todo, meet = set(), [(0,) * len(streams)], False
    while todo:
        state = todo.pop()
        updates = [update for stream, done in zip(streams, state, strict=True) for _, _, update in stream[:done]]
        heads = [(n, stream[state[n]]) for n, stream in enumerate(streams) if state[n] < len(stream)]
        ready = [(n, fills) for n, (fills, wait, _) in heads if not wait or updates.count(wait[0]) >= wait[1]]
        meet |= sum(fills for _, fills in ready) == 2
        fresh = {(*state[:n], state[n] + 1, *state[n + 1 :]) for n, _ in ready} - seen
        seen |= fresh
        todo += fresh
    return meet, tuple(map(len, streams)) in seen


@pytest.mark.parametrize("shared", [False, True])
def test_no_interleaving_has_a_race_that_is_missed(shared):
    rng, tally = random.Random(shared), {"race": 0, "clean": 0, "stuck": 0, "alarm": 0}
    for _ in range(500):
        # Built in one legal order, but for a few waits that ask too much.
        streams, counts = [[], [], [], []], {}
        for engine in [0, 1, 2, 3, *rng.choices(range(4), k=7)]:
            chosen = rng.choice(list(counts)) if counts and rng.random() < 0.8 else None
            wait = chosen and (chosen, max(1, counts[chosen] + rng.choice([0] * 12 + [-1] * 4 + [1])))
            update = rng.choice([3, 4, 5]) if shared else 3 + engine
            streams[engine].append([False, wait, update])
            counts[update] = counts.get(update, 0) + 1
        rng.choice(streams[0])[0] = rng.choice(streams[1])[0] = True
        text = TOP
        for name, stream in zip(rng.sample(["dve", "pool"], 2) + ["pe", "sp"], streams, strict=True):
            text += f"engine {name}\n"
            for fills, wait, update in stream:
                text += "memset dst=sbuf(0,0)[1] dtype=f32 partitions=1" if fills else "nop"
                text += (f" wait=s{wait[0]}>={wait[1]}" if wait else "") + f" update=s{update}++\n"
        (meet, ends), found = explore(streams), kinds(text)
        assert ("deadlock" in found) != ends, text
        if ends:
            assert "race" in found or not meet, text
        tally["stuck" if not ends else "race" if meet else "alarm" if found else "clean"] += 1
    assert min(tally["race"], tally["clean"], tally["stuck"]) > 15, tally
    # With shared counts the exact answer is NP-hard, and the sanitizer errs on the safe side.
    assert tally["alarm"] <= (tally["clean"] // 4 if shared else 0), tally


# Tile A holds data with a hole, B holds data, and P predicates or indices. The result goes to D, which holds data.
A, B, P, D = (f"sbuf(0,{offset:#x})" for offset in (0x4000, 0x4100, 0x4200, 0x4300))
UNARY = f"dst={D}[32] dst_type=f32 src={A}[32] src_type=f32 partitions=32"
CHOSEN = f"dst={D}[32] dst_type=f32 src0={P}[32] src0_type=u32 src1={A}[32] src1_type=f32 partitions=32"
ARRAY = "dtype=f32 rows=32 columns=32 row_groups=1 column_groups=1"
DRAIN = f"dve copy dst={D}[32] dst_type=f32 src=psum(0,0)[32] src_type=f32 partitions=32"
SELECTORS = f"dve load_selectors bytes=[{','.join(str(255 if n % 5 == 0 else n * 7 % 32) for n in range(32))}]"


def back(tile):
    return f"sbuf(0,{int(tile[7:-1], 16) + 124})[32:-1]"


def indirect(origin):
    """Thirty-two elements past `origin`, by the indices in P."""
    return f"0x20004200[0:{int(origin[7:-1], 16)},0:0,0:32,0:0]"


FLOWS = {
    "strided": [f"dve copy {UNARY.replace(f'{A}[32]', f'{A}[4:8,8]')}"],
    "cast": [f"dve cast {UNARY.replace('dst_type=f32', 'dst_type=bf16')}"],
    "scalar": [f"dve tensor_scalar {UNARY.replace(A, B)} op0=add scalar0=sbuf(0,0x4010)"],
    "reduce": [f"dve reduce op=add dims=x {UNARY.replace(f'{A}[32]', f'{A}[4:8,8]').replace(f'{D}[32]', f'{D}[8]')}"],
    "lanes": [f"pool lane_reduce op=add axis=partitions {UNARY}"],
    "transpose": [f"dve transpose {UNARY}"],
    "shuffle": [SELECTORS, f"dve shuffle {UNARY}"],
    "shuffle_keeps": [SELECTORS, f"dve shuffle {UNARY.replace(A, B).replace(D, A)}", f"dve copy {UNARY}"],
    "select": [f"dve copy_predicated {CHOSEN}"],
    "select_keeps": [f"dve copy_predicated {CHOSEN.replace(A, B).replace(D, A)}", f"dve copy {UNARY}"],
    "affine": [
        "pool move dst=[r4] values=[0] count=1 dtype=f32 source=immediate",
        f"pool affine_select {UNARY} base=-3 ramp=[4:3,8:-4] partition_step=1 test=ge fill=r4",
    ],
    "range": [f"dve range_select {UNARY} base=3.0 test0=ge bound0=9.0 test1=lt bound1=20.0 fill=-9.0"],
    "select_reduce": [
        f"dve select_reduce {CHOSEN} scalar=-9.0 op1=max accumulate=zero_add",
        f"dve read_vector_accumulator dst={D}[1] dtype=f32 partitions=32",
    ],
    "scan": [f"dve scan {CHOSEN.replace(P, B).replace('u32', 'f32')} op0=add op1=add scalar=0.0 scalar_type=f32"],
    "gather": [
        f"pool load_gather_table src={A}[16] dtype=f32 first_index=0 mask=15 partitions=32",
        f"pool gather dst={D}[32] dst_type=f32 indices={P}[32] index_type=u32 on_miss=skip partitions=32",
    ],
    "local_gather": [
        f"pool indirect_copy dst={D}[32] dst_type=f32 src={A} src_type=f32 src_size=32 indices={P} count=32 src_run=1"
        " partitions=32"
    ],
    "weights": [
        f"pe load_weights src={back(A)} {ARRAY}",
        f"pe matmul dst=psum(0,0)[32] src={B}[32] {ARRAY} begin=1",
        DRAIN,
    ],
    "accumulated": [
        f"pe load_weights src={back(B)} {ARRAY}",
        f"pe matmul dst=psum(0,0)[16] src={A}[16] {ARRAY} begin=1",
        f"pe matmul dst=psum(0,0)[32] src={B}[32] {ARRAY}",
        DRAIN,
    ],
    "array_transpose": [
        f"pe load_weights src={back(A)} {ARRAY} transpose=1",
        f"pe matmul dst=psum(0,0)[32] src=sbuf(0,0x4400)[32] {ARRAY} begin=1",
        DRAIN,
    ],
    "dma_transpose": ["sp trigger queue=q block=2", "sp nop wait=s10>=16"],
    "cumulative": [f"dve cumulative op=add dims=x {UNARY}"],
    "transpose_reduce": [f"dve transpose_reduce op=add dims=x {UNARY.replace(f'{D}[32]', f'{D}[1]')}"],
    "transpose_scalar": [f"dve transpose_tensor_scalar {UNARY} op0=multiply scalar0=3.0"],
    "loaded_scalars": [
        "dve load_scalars src=sbuf(0,0x4000)[8] dtype=f32 partitions=32",
        f"dve tensor_scalars op=add dims=xyz {UNARY.replace(f'{A}[32]', f'{B}[4,1,1,8:4]')}",
    ],
    "scalar_select": [
        f"dve scalar_select dst={D}[32] src={A}[32] dtype=f32 predicate={P} predicate_type=u32 partitions=32"
    ],
    "range_from_memory": [f"dve range_select {UNARY} base={B} test0=ge bound0=4.0 test1=lt bound1=20.0 fill=-9.0"],
    "dequantize": [
        f"pool dequantize format=int4_to_e5m2 {UNARY.replace(f'{A}[32]', f'{A}[16]').replace('f32', 'u32')}"
    ],
    "dge_transpose": [
        "sp device_transpose_dma src=var(SB,0x4000) src_loops=[2:0x400000] dst=var(SB,0x4300) dst_loops=[2:64]"
        " src_type=u32 dst_type=u32 tile_row_step=0x40000 tile_rows=16 tile_columns=32 semaphore=10",
        "sp nop wait=s10>=16",
    ],
    "trn3_exponential": [f"dve exponential {UNARY} scalar0=1.0"],
    "trn3_exponential_sum": [
        f"dve exponential {UNARY} accumulate=zero_add",
        f"dve read_vector_accumulator dst={D}[1] dtype=f32 partitions=32",
    ],
    "trn3_gather": [f"dve copy {UNARY.replace(f'{A}[32]', indirect(A))}"],
    "trn3_gather_scatter": [f"dve copy {UNARY.replace(f'{D}[32]', indirect(D))}"],
}
MX_SCALES = f"dve memset dst={P}[32] dtype=u8 value=0x7f partitions=32"
MX_ARRAY = "count=128 dtype=fp4_e2 rows=32 columns=32 row_groups=1 column_groups=15"


def mx_product(weights, moving):
    """Each operand has an element of two bytes for each of 32 columns, so the hole is two elements."""
    last = f"sbuf(0,{int(weights[7:-1], 16) + 62})"
    return [
        MX_SCALES,
        f"pe load_weights_mx src={last} step=-1 scales=sbuf(0,0x421f) {MX_ARRAY}",
        f"pe matmul_mx dst=psum(0,0)[32] dst_type=f32 src={moving} step=1 scales={P} {MX_ARRAY} begin=1",
        DRAIN,
    ]


# With how many results depend on the hole. Which of those one value changes is a matter of chance.
WIDE_FLOWS = {
    "sort": ([f"pool sort test=gt {UNARY.replace(f'{D}[32]', f'{D}[2,16:2]')}"], 32),
    "top_k": ([f"pool top_k values={B}[2] indices={D}[2] src={A}[64] dtype=bf16 n=1000 k=32 partitions=32"], 32),
    "sequence_bounds": (
        [f"pool sequence_bounds dst={D}[16,1,2:16] dst_type=f32 src={A}[16] src_type=f32 partitions=1"],
        32,
    ),
    "match_positions": (
        [
            f"dve load_match_values src={B}[8] dtype=f32 partitions=32",
            f"dve match_replace8 {UNARY.replace(D, P)}",
            f"dve read_indices dst={D}[8] dtype=u32 partitions=32",
        ],
        8,
    ),
    "trn3_quantize": (
        [f"dve quantize_mx dst={D} count=64 step=1 scales={P} dst_type=fp8_e4 src={A}[64] src_type=bf16 partitions=32"],
        8,
    ),
    "trn3_mx_weights": (mx_product(A, B), 64),
    "trn3_mx_moving": (mx_product(B, A), 64),
}


def with_hole(name, steps, hole, is_filled):
    """The input `x` has five tiles. The hole is the element of the first that is loaded only if `is_filled`."""
    row, column = hole
    pieces = [(0, 0, row, 32), (row + 1, 0, 31 - row, 32), (row, 0, 1, column), (row, column + 1, 1, 31 - column)]
    pieces = [(0, *piece) for piece in pieces + [(row, column, 1, 1)] * is_filled] + [
        (n, 0, 0, 32, 32) for n in range(1, 5)
    ]
    top = TOP.replace("trn2", "trn3") if name.startswith("trn3") else TOP
    lines = [top, "input x uint32[5,32,32]", "output y uint32[32,32]", "queue q", "block q 0 semaphore=s8"]
    for tile, top, left, rows, width in (piece for piece in pieces if piece[3] and piece[4]):
        source, target = 4096 * tile + 128 * top + 4 * left, f"{top},{0x4000 + 0x100 * tile + 4 * left}"
        lines.append(f"copy from=x({source})[{4 * width},{rows}:128] to=SB({target})[{4 * width},{rows}:0x40000]")
    lines += [
        "block q 1 semaphore=s9",
        "copy from=SB(0,0x4300)[128,32:0x40000] to=y(0)[4096]",
        "block q 2 semaphore=s10",
    ]
    lines.append(
        "transpose from=SB(0,0x4000)[128,32:0x40000] to=SB(0,0x4300)[128,32:0x40000] shape=[1,1,16,8] element_size=4"
    )
    for count, step in enumerate(
        ["sp trigger queue=q block=0", "sp nop wait=s8>=16", *steps, "sp trigger queue=q block=1"]
    ):
        engine, instruction = step.split(" ", 1)
        lines += [f"engine {engine}", f"nop wait=s3>={count}", f"{instruction} update=s3++"]
    return opentrn.load("\n".join(lines).encode())


@pytest.mark.parametrize("name", FLOWS)
def test_uninitialized_data_reaches_exactly_what_garbage_would_change(name):
    rng, reached = np.random.default_rng(list(name.encode())), 0
    for _ in range(14):
        x = (rng.random((5, 32, 32), np.float32) + 1).view(np.uint32)
        x[2], x[4] = (
            rng.integers(0, 24 if "gather" in name else 2, (32, 32)),
            np.eye(32, dtype="f4")[rng.permutation(32)].view("u4"),
        )
        hole = int(rng.integers(32)), int(rng.choice([4, rng.integers(32)]))
        filled = with_hole(name, FLOWS[name], hole, True)
        assert filled.check([x]) == []
        before = filled.run([x])["y"]
        x[0][hole] = np.float32(1e6).view(np.uint32)
        changed = np.argwhere(filled.run([x])["y"] != before)
        notes = [note for finding in with_hole(name, FLOWS[name], hole, False).check([x]) for note in finding["notes"]]
        expected = [f"it reaches {len(changed)} of its 1024 elements, the first at {at}" for at in changed[:1].tolist()]
        assert notes == expected, hole
        reached += bool(expected)
    assert reached


@pytest.mark.parametrize("name", WIDE_FLOWS)
def test_uninitialized_data_reaches_only_the_results_that_depend_on_it(name):
    (steps, count), hole = WIDE_FLOWS[name], (0, 4)
    x = (np.random.default_rng(0).random((5, 32, 32), np.float32) + 1).view(np.uint32) & 0xFFFF3FFF
    x[0][hole] = x[1, 0, 0]
    filled = with_hole(name, steps, hole, True)
    assert filled.check([x]) == []
    before = filled.run([x])["y"]
    x[0][hole] = x[0, 0, 5] if name == "sequence_bounds" else 0x49744974
    assert 0 < np.count_nonzero(filled.run([x])["y"] != before) <= count
    (finding,) = with_hole(name, steps, hole, False).check([x])
    assert finding["notes"][0].startswith(f"it reaches {count} of its 1024 elements")

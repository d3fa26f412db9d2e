"""DMA, registers, branches and semaphores, and the programs that must be refused."""

import numpy as np
import pytest
from harness import EXAMPLES, opentrn
from workbench import BF16, Workbench, assert_bits, normal, psum, random_bits

DONE = "semaphore=10 increment=16"


def set_register(bench, engine, register, value):
    bench.do(engine, f"move dst=[r{register}] values=[{value:#x}] count=1 dtype=u32 source=immediate")


def into_sbuf(tile):
    return f"dst=var(SB,{tile.offset}) dst_run={tile.value[0].nbytes} dst_loops=[{len(tile.value)}:0x40000]"


def out_of_sbuf(tile):
    return into_sbuf(tile).replace("dst", "src")


def test_descriptors_that_compute():
    bench, a, b = Workbench(), normal(5, 129), normal(5, 129, seed=1)
    x, y = (f"{bench.put(each).side}:float32" for each in (a, b))
    cast, added, scaled, least, most = bench.empty(5, 129, BF16), *(bench.empty(5, 129) for _ in range(4))
    bench.block(f"cast from={x} to={cast.side}:bfloat16", f"fma from={x}*0.5 from={y}*-2 to={scaled.side}:float32")
    for op, tile in (("add", added), ("min", least), ("max", most)):
        bench.block(f"{op} from={x} from={y} to={tile.side}:float32")
    bench.run()
    expected = [a.astype(BF16), a + b, a / 2 - 2 * b, np.minimum(a, b), np.maximum(a, b)]
    for tile, values in zip([cast, added, scaled, least, most], expected, strict=True):
        assert_bits(tile.value, values)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_a_transposing_descriptor(dtype):
    bench, a = Workbench(), random_bits(dtype, 3, 16, 40)
    y = bench.empty(120, 16, dtype)
    bench.tensor("a", a)
    bench.block(f"transpose from=a(0)[{a.nbytes}] to={y.side} shape=[1,1,16,40] element_size={a.itemsize}")
    bench.run()
    assert_bits(y.value, a.swapaxes(1, 2).reshape(120, 16))


@pytest.mark.parametrize("seed", range(8))
def test_the_two_sides_of_a_descriptor_differ_in_shape(seed):
    rng, bench, a = np.random.default_rng(seed), Workbench(), random_bits(np.uint8, 1 << 16)
    bench.put(normal(1, 1))
    bench.tensor("a", a)
    expected = {}
    for n in range(10):
        run, inner, outer = int(rng.choice([1, 2, 3, 4, 8, 16, 33, 129])), *rng.integers(1, 9, 2)
        steps, gap = rng.integers(0, 300, 2), int(rng.integers(0, 5))
        stream = a[np.add.outer(np.add.outer(np.arange(outer) * steps[1], np.arange(inner) * steps[0]), np.arange(run))]
        expected[f"b{n}"] = np.pad(stream.reshape(-1, inner), [(0, 0), (0, gap)])
        bench.tensor(f"b{n}", np.zeros_like(expected[f"b{n}"]))
        source = f"a(0)[{run},{inner}:{steps[0]},{outer}:{steps[1]}]"
        bench.block(f"copy from={source} to=b{n}(0)[{inner},{run * outer}:{inner + gap}]")
    bench.run()
    for name, values in expected.items():
        assert_bits(bench.tensors[name], values)


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_dge_converts_and_takes_its_offset_from_a_register(target):
    bench, a = Workbench(target), normal(9, 129)
    y = bench.empty(5, 127, BF16)
    bench.tensor("a", a)
    bench.declare("variable table dge-table list=[SB,a]")
    set_register(bench, "pool", 6, 4 * (3 * 129 + 2))
    source = "src=table(1,r6) src_run=508 src_loops=[5:516] src_type=f32"
    bench.transfer("pool", f"dma {source} {into_sbuf(y)} dst_type=bf16 {DONE}", "dma_extension")
    bench.run()
    assert_bits(y.value, a[3:8, 2:].astype(BF16))


def test_dge_gathers_rows_and_scatters_them_with_a_sum():
    bench, a, rows = Workbench(), normal(40, 5), np.array([[7], [39], [7], [0], [12]], np.uint32)
    indices, y = bench.put(rows), bench.empty(5, 5)
    bench.tensor("a", a)
    common, far = f"kind=indirect src_type=f32 dst_type=f32 {DONE}", "src=var(a,0) src_run=20 src_loops=[5:20]"
    gather = f"dma_extension mode=gather src_indices={indices.address} index_partitions=5"
    bench.transfer("pool", f"dma {far} {into_sbuf(y)} {common}", gather)
    scatter = f"dma_extension mode=scatter dst_indices={indices.address} index_partitions=5 compute=add"
    bench.transfer("pool", f"dma {out_of_sbuf(y)} {far.replace('src', 'dst')} {common}", scatter)
    bench.run()
    assert_bits(y.value, a[rows[:, 0]])
    np.add.at(a, rows[:, 0], y.value)
    assert_bits(bench.tensors["a"], a)


def gather_by_address(rows):
    """What trn1's compiler does: indices become device addresses, which are checked and then followed."""
    bench, count = Workbench("trn1"), len(rows)
    indices, y = bench.put(np.array(rows, np.int32)[:, None]), bench.empty(count, 5)
    base, addresses = bench.empty(count, 1, np.uint64), bench.empty(count, 1, np.uint64)
    bench.tensor("a", normal(40, 5))
    bench.declare("variable where pointer to=a", "queue indirect type=data indirect=1 num_queues=4 semaphores=[s11]")
    bench.block(f"copy from=where(0)[8,{count}:0] to={base.side}")
    ops = f"op0=multiply scalar0=20 scalar0_type=i32 op1=add scalar1={base.address} scalar1_type=u64"
    bench.do("pool", f"address_arithmetic {addresses:dst} {indices:src} {ops} partitions={count}")
    bounds = f"base={base.address} base_type=u64 size=800 size_type=u64"
    bench.do("pool", f"range_check {addresses:src} {bounds} partitions={count}")
    near = f"var=0 offset={y.offset} run=20 loops=[{count}:0x40000]"
    far = f"addresses={addresses.address} address_loops=[1,{count}:0x40000]"
    bench.transfer("pool", f"indirect_dma mode=gather {far} {near}", semaphore=11, amount=8)
    return bench, y


def test_trn1_gathers_by_device_address():
    bench, y = gather_by_address([39, 0, 5, 5])
    bench.run()
    assert_bits(y.value, bench.tensors["a"][[39, 0, 5, 5]])


@pytest.mark.parametrize("row", [40, -1])
def test_an_address_outside_its_tensor_stops_the_run(row):
    message = gather_by_address([0, row])[0].run(status=1)
    assert "out of bounds" in message and "range_check" in message


@pytest.mark.parametrize("limit", [1, 5, 4097])
def test_a_loop_on_registers(limit):
    bench = Workbench()
    bench.tensor("n", np.array([limit, 0], np.int32))
    bench.put(normal(1, 1))

    # Variable 3 is the first output, after SBUF and the two inputs.
    access = "dtype=i32 var=3 counts=[1,1] steps=[1,1]"
    bench.do("dve", f"load data=[1] {access}")
    bench.raw(
        "dve",
        "label id=1",
        "alu op=add dtype=i32 dst=r2 src0=r2 src1=r1",
        "alu op=subtract dtype=i32 dst=r1 src0=r1 source=immediate value=1",
        "branch test=gt dtype=i32 src0=r1 target=1",
    )
    bench.do("dve", f"store data=[2] offset=4 {access}")
    bench.run()
    assert bench.tensors["n"].tolist() == [limit, sum(range(limit + 1))]


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["nop update=s20+=5", "nop update=s20--", "nop wait=s20==4"], 0),
        (["nop update=s20+=5", "nop wait=s20<5"], 1),
        (["nop update=s20=7", "clear_semaphores mode=range first=20 last=21", "nop wait=s20==0"], 0),
        (["semaphores update=s20++ update2=s21++", "semaphores wait=s20>=1 wait2=s21>=1", "set_ordering"], 0),
        (["nop update=s20++", "semaphores wait=s20>=1 wait2=s21>=1"], 1),
        (["engine_barrier"], 1),
    ],
)
def test_waits_and_updates(lines, status):
    bench = Workbench()
    bench.put(normal(1, 1))
    bench.raw("act", *lines)
    assert ("deadlock" in bench.run(status)) == bool(status)


def test_a_core_barrier_needs_both_cores(tmp_path):
    first, _, last = (EXAMPLES / "two_cores.tasm").read_text().rpartition("core_barrier")
    (tmp_path / "p.tasm").write_text(first + "nop" + last)
    assert (
        "the other core to reach this barrier"
        in opentrn("run", tmp_path / "p.tasm", "--random-inputs", status=1).stderr
    )


FILL = "memset dtype=f32 partitions=1"


@pytest.mark.parametrize(
    ("target", "engine", "instruction", "status", "words"),
    [
        ("trn2", "pool", f"{FILL} dst={psum(4)}", 1, "GpSimd cannot reach PSUM"),
        ("trn2", "pe", f"{FILL} dst=sbuf(0,0)[4]", 1, "the pe engine has no `memset`"),
        ("trn1", "dve", f"{FILL} dst=sbuf(0,0x30000)[1]", 1, "out of bounds"),
        ("trn2", "dve", f"{FILL} dst=sbuf(0,0x37ffc)[2]", 1, "out of bounds"),
        ("trn3", "dve", f"{FILL} dst=sbuf(0,0x3fffc)[1]", 0, ""),
        ("trn3", "dve", f"{FILL} dst=sbuf(0,4)[3:-1]", 1, "out of bounds"),
        ("trn3", "dve", f"{FILL} dst=psum(0,0x4000)[1]", 1, "out of bounds"),
        ("trn2", "dve", "memset dtype=f32 partitions=2 dst=sbuf(127,0)[1]", 1, "out of bounds"),
        ("trn2", "dve", f"{FILL} dst=sbuf(0,2)[1]", 1, "not aligned"),
        ("trn1", "pool", "core_barrier", 1, "trn1 has no `core_barrier`"),
        ("trn2", "dve", f"{FILL} dst=sbuf(0,0)[1] parallel=1", 3, "`parallel`"),
        ("trn2", "pool", "decode_jpeg", 3, "`decode_jpeg`"),
    ],
)
def test_what_a_chip_would_not_do(target, engine, instruction, status, words):
    bench = Workbench(target)
    bench.put(normal(1, 1))
    bench.do(engine, instruction)
    assert words in bench.run(status)


def test_a_bit_that_no_field_explains_is_not_skipped():
    bench = Workbench()
    bench.put(normal(1, 1))
    bench.raw("sp", "raw b110" + "00" * 60 + "0400")
    assert "byte 62 of `set_ordering`" in bench.run(status=3)

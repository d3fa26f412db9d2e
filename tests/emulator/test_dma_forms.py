"""Transposing transfers, the device's own forms of DMA and memory access, and copies between cores, against NumPy."""

import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from workbench import Workbench, assert_bits, normal, random_bits

DONE = "semaphore=10 increment=16"


def in_sbuf(tile):
    return f"var(SB,{tile.offset:#x})"


@pytest.mark.parametrize("device_form", [False, True])
@pytest.mark.parametrize(("dtype", "columns", "tiles"), [(np.uint16, 128, 3), (np.uint16, 16, 1), (np.uint32, 33, 2)])
def test_a_transfer_that_transposes_tiles(device_form, dtype, columns, tiles):
    bench, a = Workbench(), random_bits(dtype, 16 * tiles, 200)
    bench.tensor("a", a)
    y, size, pitch = bench.empty(columns, 16 * tiles, dtype), a.itemsize, a[0].nbytes
    src = f"src=var(a,{3 * size}) src_loops=[{tiles}:{16 * pitch}] src_type={y.type}"
    dst = f"dst={in_sbuf(y)} dst_loops=[{tiles}:{16 * size}] dst_type={y.type}"
    tile = f"tile_row_step={pitch} tile_rows=16 tile_columns={columns}"
    if device_form:
        bench.transfer("sp", f"device_transpose_dma {src} {dst} {tile} semaphore=10")
    else:
        runs = f"src_run={columns * size} dst_run={16 * size}"
        bench.transfer("sp", f"dma kind=transpose {src} {dst} {runs} {DONE}", f"dma_extension {tile}")
    bench.run()
    assert_bits(y.value, a[:, 3 : 3 + columns].T)


def gather_transposed(device_form, picks, bound="error"):
    """Of each picked row, two runs of 40 elements."""
    bench, a, count = Workbench(), random_bits(np.uint16, 300, 100), len(picks)
    bench.tensor("a", a)
    indices = bench.put(np.resize(picks, (2, 128)).T.astype(np.uint32))
    y = bench.empty(40, 2 * count, np.uint16)
    src = f"src=var(a,0) src_loops=[2:100,{count}:200] src_type=u16 src_bound={bound}(r0) dst={in_sbuf(y)} dst_type=u16"
    if device_form:
        dst = f"dst_step={2 * count} dst_counts=[{count},2] run=80 indices={indices.address}"
        bench.transfer(
            "pool", f"device_gather_transpose_dma {src} {dst} index_partitions=128 gather_dim=1 semaphore=10"
        )
    else:
        dst = f"dst_loops=[{count}:2,2:{2 * count}] src_run=80 dst_run=80"
        extension = f"dma_extension src_indices={indices.address} index_partitions=128 gather_dim=1"
        bench.transfer("pool", f"dma kind=gather_transpose {src} {dst} {DONE}", extension)
    return bench, a, y


@pytest.mark.parametrize("device_form", [False, True])
@pytest.mark.parametrize("count", [16, 256])
def test_a_gather_that_transposes(device_form, count):
    picks = np.random.default_rng(0).integers(0, 300, count)
    bench, a, y = gather_transposed(device_form, picks)
    bench.run()
    assert_bits(y.value, np.hstack([a[picks, :40].T, a[picks, 50:90].T]))


def test_a_transposing_gather_past_its_source():
    picks = np.array([300, *range(15)])
    assert "index 0 is 300" in gather_transposed(False, picks)[0].run(1)
    bench, a, y = gather_transposed(False, picks, "skip")
    bench.run()
    assert (y.value[:, 0] == 0x5A5A).all()
    assert_bits(y.value[:, 1:16], a[:15, :40].T)


def test_the_devices_direct_and_indexed_transfers():
    bench, a, picks = Workbench(), normal(50, 7), np.array([[9], [49], [0], [9]], np.uint32)
    bench.tensor("a", a)
    indices, sums, rows = bench.put(picks), bench.put(np.ones((4, 7), np.float32)), bench.empty(4, 7)
    common = (
        f"src=var(a,0) src_run=28 src_loops=[4:28] dst_run=28 dst_loops=[4:0x40000] src_type=f32 dst_type=f32 {DONE}"
    )
    bench.transfer("sp", f"device_dma compute=add dst={in_sbuf(sums)} config=3 {common}")
    bench.transfer(
        "pool", f"device_indexed_dma dst={in_sbuf(rows)} src_indices={indices.address} index_partitions=4 {common}"
    )
    bench.run()
    assert_bits(sums.value, a[:4] + 1)
    assert_bits(rows.value, a[picks[:, 0]])


@pytest.mark.parametrize(("high", "status"), [(0, 0), (1, 1)])
def test_an_offset_in_two_registers(high, status):
    bench, a = Workbench(), normal(1, 64)
    bench.tensor("a", a)
    bench.declare("variable listed dge-table list=[a]")
    y = bench.empty(1, 8)
    bench.do("pool", f"move dst=[r6,r7] values=[0x28,{high:#x}] count=2 dtype=u32 source=immediate")
    sides = f"src=0x2c00000000000006 src_run=32 src_loops=[1] dst={in_sbuf(y)} dst_run=32 dst_loops=[1]"
    bench.transfer("pool", f"dma {sides} {DONE}")
    message = bench.run(status)
    if status:
        assert f"bytes {2**32 + 40}.." in message
    else:
        assert_bits(y.value, a[:, 10:18])


def test_registers_to_and_from_a_device_address():
    bench = Workbench()
    bench.tensor("a", np.arange(10, 14, dtype=np.uint32))
    bench.declare("variable where pointer id=40 to=a")
    bench.do("sp", "load data=[2,3] dtype=u32 var=40 counts=[2,1] steps=[1,0]")
    bench.do("sp", "load_memory data=[4,5] dtype=u32 address=registers(r2,r3) counts=[2,1] steps=[3,0]")
    bench.do("sp", "store_memory data=[5,4] dtype=u32 address=registers(r2,r3) counts=[2,1] steps=[1,0]")
    bench.run()
    assert bench.tensors["a"].tolist() == [13, 10, 12, 13]


def test_instructions_that_change_no_result_still_signal():
    bench, a = Workbench(), normal(1, 4)
    x, y = bench.put(a), bench.empty(1, 4)
    for instruction in ["engine_nop", "flush_instructions", "device_branch_hint", "notify", "tensor_done"]:
        bench.do("pool", instruction)
    bench.do("pool", "runtime action=reload_library library=3")
    bench.do("pool", f"copy {y:dst} {x:src} partitions=1")
    bench.do("pool", "runtime action=exit")
    bench.raw("pool", f"memset dst={y} dtype=f32 partitions=1")
    bench.run()
    assert_bits(y.value, a)


def swapping_cores(rounds=2, waits="wait=s8>=16", second_core="copy_to_core"):
    """Each core sends its tile to the other, which sends it on from there."""
    text = "opentrn-asm 1\ntarget trn2\ninput x float32[2,40,6]\noutput y float32[2,40,6]\n"
    for core, name in enumerate(["copy_to_core", second_core]):
        text += f"core {core}\nqueue io\nblock io 0 semaphore=s8\n"
        text += f"copy from=x({960 * core})[960] to=SB(0,0x4000)[24,40:0x40000]\nblock io 1 semaphore=s9\n"
        text += f"copy from=SB(0,{0x4000 + 0x40 * rounds})[24,40:0x40000] to=y({960 * core})[960]\n"
        text += f"engine sp\ntrigger queue=io block=0\ntrigger queue=io block=1 wait=s3>={rounds}\nnop wait=s9>=16\n"
        text += "engine pool\n"
        for start in range(0x4000, 0x4000 + 0x40 * rounds, 0x40):
            sides = f"dst=sbuf(0,{start + 0x54})[6:-1] dst_type=f32 src=sbuf(0,{start})[6] src_type=f32"
            text += f"{name} {sides} partitions=40 {'cores=2' if name != 'copy' else ''} {waits} update=s3++\n"
    return text


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_cores_that_copy_to_each_other(rounds, tmp_path):
    x, path = normal(2, 40, 6), tmp_path / "p.tasm"
    path.write_text(swapping_cores(rounds))
    np.savez(tmp_path / "in.npz", x=x)
    for seed in range(6):
        command("run", path, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--schedule-seed", seed)
        assert_bits(np.load(tmp_path / "out.npz")["y"], x[::-1, :, ::-1] if rounds % 2 else x)
    assert opentrn.load(path).check([x]) == []
    assert "copy_to_core" in command("profile", path).stdout


def test_a_copy_to_the_other_core_that_is_too_early_or_alone(tmp_path):
    findings = opentrn.load(swapping_cores(waits="").encode()).check([normal(2, 40, 6)])
    assert "race" in [finding["kind"] for finding in findings]
    (tmp_path / "p.tasm").write_text(swapping_cores(second_core="copy"))
    assert "the other core to copy too" in command("run", tmp_path / "p.tasm", "--random-inputs", status=1).stderr

"""Memory that nothing has written is NaN in every float type, for every kind of run, and costs nothing."""

import os
import subprocess
import sys

import libnrt
import ml_dtypes
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from libnrt import DEVICE, nrt, ok

MIB = 1 << 20
HEAD = "opentrn-asm 1\ntarget trn2\n"
# `y` gets 16 bytes each of SBUF, PSUM, scratch and the accumulator, and 16 are left alone. Then all are overwritten.
LEAKS = (
    HEAD
    + """output y float32[20]
variable s tmp-buf size={scratch}
queue q
block q 0 semaphore=s8
copy from=SB(0,0x4000)[48] to=y(0)[48]
copy from=s({last})[16] to=y(48)[16]
block q 1 semaphore=s9
copy from=SB(0,0x4000)[16] to=s({last})[16]
engine act
read_accumulator dst=sbuf(0,0x4020)[1] dtype=f32 count=1 partitions=1 update=s3++
engine dve
copy dst=sbuf(0,0x4010)[4] dst_type=f32 src=psum(0,0)[4] src_type=f32 partitions=1 update=s3++
memset dst=psum(0,0)[4] dtype=u32 partitions=1 wait=s8>=16
memset dst=sbuf(0,0x4000)[12] dtype=u32 partitions=1 update=s4++
engine sp
trigger queue=q block=0 wait=s3>=2
trigger queue=q block=1 wait=s4>=1
nop wait=s9>=16
"""
)


def copying(size, *ranges):
    """Copies ranges of `x` to the same places in `y`, through scratch."""
    text = HEAD + f"input x uint8[{MIB}]\noutput y uint8[{size}]\nvariable s tmp-buf size={size}\n"
    text += "queue q\nblock q 0 semaphore=s8\n"
    text += "".join(f"copy from=x(0)[{length}] to=s({at})[{length}]\n" for at, length in ranges)
    text += "block q 1 semaphore=s9\n"
    text += "".join(f"copy from=s({at})[{length}] to=y({at})[{length}]\n" for at, length in ranges)
    return text + "engine sp\ntrigger queue=q block=0\ntrigger queue=q block=1 wait=s8>=16\nnop wait=s9>=16\n"


def test_no_program_sees_what_another_left():
    sizes = [16, 5 * MIB, 64, 3 * MIB, 40 * MIB, 5 * MIB, 16]
    models = [opentrn.load(LEAKS.format(scratch=size, last=size - 16).encode()) for size in sizes]
    for model in models * 2:
        assert np.isnan(model.run()["y"]).all()


def test_loaded_programs_share_the_memory_of_their_runs():
    script = """
import numpy as np, opentrn, resource
def peak(sizes):
    for n in sizes:
        graph = f"HloModule m\\nENTRY e {{ x = f32[128,{n}] parameter(0)\\n ROOT y = f32[128,{n}] tanh(x) }}"
        models.append(opentrn.compile(graph))
        models[-1].run([np.ones((128, n), "f4")])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
models = []
print(peak(range(20000, 20004)), peak(range(20004, 20024)))
"""
    few, many = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert many - few < 100, "each of these runs fills 20 MiB of SBUF"


@pytest.mark.parametrize("scratch", [16, 5 * MIB, 40 * MIB])
def test_every_run_starts_from_poison(scratch, tmp_path):
    text = LEAKS.format(scratch=scratch, last=scratch - 16)
    model = opentrn.load(text.encode())
    for _ in range(3):
        assert np.isnan(model.run()["y"]).all()
    (tmp_path / "p.tasm").write_text(text)
    command("run", tmp_path / "p.tasm", "-o", tmp_path / "out.npz")
    assert np.isnan(np.load(tmp_path / "out.npz")["y"]).all()


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3", "float8_e4m3fn", "float8_e3m4"]
)
def test_poison_is_nan_in_every_float_type(dtype):
    y = opentrn.load(f"{HEAD}output y uint8[8]\n".encode()).run()["y"]
    assert np.isnan(y.view(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)).all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("threads", [1, 3])
def test_writes_across_huge_pages_keep_the_poison_around_them(seed, threads):
    random = np.random.default_rng(seed)
    size = int(random.integers(2 * MIB, 24 * MIB))
    ranges = [(int(random.integers(size - MIB)), int(random.integers(1, 60_000))) for _ in range(5)]
    ranges += [(2 * MIB - 8, 8), (size - 3, 3)]
    x, expected = np.full(MIB, 7, np.uint8), np.full(size, 0xFF, np.uint8)
    for at, length in ranges:
        expected[at : at + length] = 7
    model = opentrn.load(copying(size, *ranges).encode())
    y = model.run([x], threads=threads)["y"]
    assert np.array_equal(y, expected)

    # What the caller wrote in between is kept too.
    y = opentrn.load(f"{HEAD}output y uint8[{size}]\n".encode()).run()["y"]
    y[expected != 7] = expected[expected != 7] = 9
    assert np.array_equal(model.run([x], out={"y": y}, threads=threads)["y"], expected)


def test_huge_areas_cost_only_what_is_written(tmp_path):
    size = 3 << 30
    (tmp_path / "p.tasm").write_text(copying(size, (0, 64), (size - 64, 64)))
    script = f"""
import resource, numpy, opentrn
y = opentrn.load({os.fspath(tmp_path / "p.tasm")!r}).run([numpy.ones({MIB}, "u1")])["y"]
assert (y[63], y[64], y[1 << 30], y[-1]) == (1, 255, 255, 1)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 200 << 10


@pytest.mark.parametrize("size", [12, 7 * MIB])
def test_a_tensor_of_libnrt_starts_as_poison(size):
    with libnrt.session():
        handle = libnrt.result(nrt.tensor_allocate, DEVICE, 0, size, None)
        ok(nrt.tensor_write(handle, np.ones(size - 8, np.uint8), 4, size - 8))
        data = libnrt.read(handle, np.uint8)
    assert (data[4:-4] == 1).all() and np.isnan(data.view(np.float32)[[0, -1]]).all()

"""Runs a few instructions on NumPy arrays that lie in SBUF."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from harness import opentrn

BF16 = ml_dtypes.bfloat16
TYPE_NAMES = {
    "bfloat16": "bf16",
    "float8_e3m4": "fp8_e3",
    "float8_e4m3": "fp8_e4",
    "float8_e4m3fn": "fp8_e4",
    "float8_e5m2": "fp8_e5",
}
# Every program runs both ways, and must give the same bits.
PATHS = [[], ["--simd", "portable", "--threads", 1, "--schedule-seed", 5]]
# Rows by columns.
AWKWARD = [(1, 1), (5, 127), (127, 129), (128, 4097)]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def random_bits(dtype, *shape, seed=0):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape)


def assert_bits(got, expected):
    """Equal to the last bit, the sign of zero included. Any NaN equals any other."""
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    raw = f"u{got.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(got) & np.isnan(expected)
    np.testing.assert_array_equal(np.where(both_nan, 0, got.view(raw)), np.where(both_nan, 0, expected.view(raw)))


def measured_order(weights, moving):
    """Exact products; runs of 32 rows in order; then a balanced tree."""
    sums = np.zeros((4, weights.shape[1], moving.shape[1]), np.float32)
    for k, (w, x) in enumerate(zip(weights.astype(np.float64), moving.astype(np.float64), strict=True)):
        sums[k // 32] = sums[k // 32] + np.outer(w, x)
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


def double_row_order(weights, moving):
    """Each operand is [rows, 2, columns]. A cell's two products are rounded to 11 bits together."""
    cells = np.einsum("kpc,kpn->kcn", weights.astype(np.float64), moving.astype(np.float64))
    fraction, exponent = np.frexp(cells)
    sums = np.zeros((4, *cells.shape[1:]), np.float32)
    for k, cell in enumerate(np.ldexp(np.rint(fraction * 2**11), exponent - 11)):
        sums[k // 32] = sums[k // 32] + cell
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


@dataclasses.dataclass
class Tile:
    """`f"{tile}"` is its operand, and `f"{tile:src}"` is `src=OPERAND src_type=TYPE`."""

    value: np.ndarray
    offset: int
    pattern: str
    partition: int = 0
    memory: str = "sbuf"

    @property
    def address(self):
        return f"{self.memory}({self.partition},{self.offset:#x})"

    @property
    def type(self):
        dtype = self.value.dtype
        return TYPE_NAMES.get(dtype.name, f"{dtype.kind}{8 * dtype.itemsize}")

    @property
    def side(self):
        """As one side of a DMA descriptor."""
        return f"SB(0,{self.offset:#x})[{self.value[0].nbytes},{len(self.value)}:0x40000]"

    def walk(self, pattern, start=0, partition=0):
        offset = self.offset + start * self.value.itemsize
        return dataclasses.replace(self, offset=offset, pattern=pattern, partition=partition)

    def __format__(self, field):
        operand = f"{self.address}[{self.pattern}]"
        return f"{field}={operand} {field}_type={self.type}" if field else operand


def psum(width, dtype=np.float32, offset=0, partition=0):
    return Tile(np.zeros((1, width), dtype), offset, str(width), partition, "psum")


def indirect(indices, origin, count, loops):
    """An indirect operand has its origin and its count where a plain one of so many loops has its pattern."""
    words = [origin & 0xFFFF, origin >> 16, count] + [0] * (2 * loops - 3)
    steps = np.array(words[:loops], np.uint16).view(np.int16)
    pattern = ",".join(f"{n}:{step}" for n, step in zip(words[loops:], steps, strict=True))
    return f"{0x20000000 | indices.offset:#x}[{pattern}]"


class Workbench:
    """Each instruction waits for the one before. After `run`, every tile and tensor holds its final value."""

    def __init__(self, target="trn2"):
        self.target, self.tiles, self.tensors = target, [], {}
        self.declarations, self.lines = [], []
        self.files = []  # Those that the declarations name.
        self.free, self.ready = 0x4000, "s8>=16"
        self.counts = {}

    def put(self, array):
        self.tiles.append(Tile(np.array(array, order="C"), self.free, str(array.shape[1])))
        self.free += -(-array[0].nbytes // 64) * 64
        return self.tiles[-1]

    def empty(self, rows, columns, dtype=np.float32):
        """Holds a pattern that no test expects."""
        return self.put(np.full((rows, columns * np.dtype(dtype).itemsize), 0x5A, np.uint8).view(dtype))

    def tensor(self, name, array):
        """A variable in HBM."""
        self.tensors[name] = np.array(array, order="C")

    def declare(self, *lines):
        self.declarations += lines

    def raw(self, engine, *lines):
        self.lines += [f"engine {engine}", *lines]

    def do(self, engine, instruction):
        self.raw(engine, f"{instruction} wait={self.ready} update=s3++")
        self._await(3, 1)

    def transfer(self, engine, instruction, *extension, semaphore=10, amount=16):
        self.raw(engine, f"{instruction} wait={self.ready}", *extension)
        self._await(semaphore, amount)

    def block(self, *descriptors):
        number = len(self.lines) + 2
        self.declare(f"block io {number} semaphore=s10", *descriptors)
        self.transfer("sp", f"trigger queue=io block={number}")

    def _await(self, semaphore, amount):
        self.counts[semaphore] = self.counts.get(semaphore, 0) + amount
        self.ready = f"s{semaphore}>={self.counts[semaphore]}"

    def _arrays(self):
        return self.tensors | {f"t{n}": tile.value for n, tile in enumerate(self.tiles)}

    def _text(self):
        lines = ["opentrn-asm 1", f"target {self.target}"]
        lines += [f"input {name}_in uint8[{array.nbytes}]" for name, array in self._arrays().items()]
        lines += [f"output {name} uint8[{array.nbytes}] alias={name}_in" for name, array in self._arrays().items()]
        rows = [f"t{n}(0)[{t.value[0].nbytes},{len(t.value)}:{t.value[0].nbytes}]" for n, t in enumerate(self.tiles)]
        lines += ["queue io", *self.declarations, "block io 0 semaphore=s8"]
        lines += [f"copy from={row} to={tile.side}" for row, tile in zip(rows, self.tiles, strict=True)]
        lines += ["block io 1 semaphore=s9"]
        lines += [f"copy from={tile.side} to={row}" for row, tile in zip(rows, self.tiles, strict=True)]
        lines += ["engine sp", "trigger queue=io block=0", *self.lines]
        return "\n".join([*lines, "engine sp", f"trigger queue=io block=1 wait={self.ready}", "nop wait=s9>=16", ""])

    def run(self, status=0):
        """Returns the error message, if `status` says that there is one."""
        with tempfile.TemporaryDirectory() as name:
            program, inputs, outputs = (Path(name) / file for file in ("p.tasm", "in.npz", "out.npz"))
            program.write_text(self._text())
            for file in self.files:
                shutil.copy(file, name)
            np.savez(inputs, **{f"{name}_in": a.reshape(-1).view(np.uint8) for name, a in self._arrays().items()})
            results = []
            for options in PATHS:
                done = opentrn("run", program, "-i", inputs, "-o", outputs, *options, status=status)
                if status:
                    return done.stderr
                results.append(dict(np.load(outputs)))
        for name, array in self._arrays().items():
            np.testing.assert_array_equal(results[0][name], results[1][name], "the paths differ")
            array[...] = results[0][name].view(array.dtype).reshape(array.shape)
        return ""

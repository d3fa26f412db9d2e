"""Sorts, top-k lists and segments, against NumPy."""

import numpy as np
import pytest
from workbench import BF16, Workbench, assert_bits, normal, random_bits


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, np.int32, np.uint32, np.int16, np.uint16])
@pytest.mark.parametrize(("rows", "length", "kept"), [(1, 1, 1), (33, 129, 129), (2, 8192, 5)])
def test_sorts(dtype, rows, length, kept):
    a = random_bits(dtype, rows, length).copy()
    with np.errstate(invalid="ignore"):
        a[np.isnan(a)] = np.array(-0.0).astype(dtype)
    a[:, ::7] = 0
    bench, raw = Workbench(), f"u{a.itemsize}"
    x, up, down = bench.put(a), bench.empty(rows, 2 * kept, dtype), bench.empty(rows, 2 * kept, dtype)
    for y, test in ((up, "lt"), (down, "gt")):
        planes = y.walk(f"2:{kept},{kept}")
        bench.do("pool", f"sort test={test} {planes:dst} {x:src} index_offset=0x64 stable=1 partitions={rows}")
    bench.run()
    for y, sign in ((up, 1), (down, -1)):
        order = np.argsort(sign * a.astype(float), 1, kind="stable")[:, :kept]
        assert_bits(y.value[:, :kept], np.take_along_axis(a, order, 1))
        assert_bits(y.value[:, kept:].view(raw), (order + 100).astype(raw))


def test_a_sort_puts_nan_above_infinity():
    bench = Workbench()
    x, y = bench.put(np.array([[-np.nan, np.inf, 1, np.nan, -np.inf]], np.float32)), bench.empty(1, 10)
    bench.do("pool", f"sort test=lt {y.walk('2,5:2'):dst} {x:src} partitions=1")
    bench.run()
    assert y.value.view(np.uint32)[0, 1::2].tolist() == [4, 2, 1, 0, 3]


def as_lists(tile):
    """Each 16 partitions list their elements down first."""
    return tile.reshape(-1, 16, tile.shape[1]).transpose(0, 2, 1).reshape(len(tile) // 16, -1)


@pytest.mark.parametrize(
    ("rows", "n", "k"), [(16, 8, 1), (48, 42, 8), (128, 1000, 64), (32, 65535, 2049), (16, 33, 33)]
)
def test_top_k(rows, n, k):
    bench, written = Workbench(), -(-k // 16)
    a = normal(rows, -(-n // 16), dtype=BF16)
    # What lies past the list's end must not count.
    a[np.arange(rows) % 16 > (n - 1) % 16, -1] = 100
    x, values, indices = bench.put(a), bench.empty(rows, k + 1, BF16), bench.empty(rows, k + 1, np.uint32)
    before = indices.value.copy()
    bench.do("pool", f"top_k values={values} indices={indices} src={x} dtype=bf16 n={n} k={k} partitions={rows}")
    bench.run()
    lists = as_lists(a)[:, :n]
    order = np.argsort(-lists.astype(float), 1, kind="stable")[:, :k][:, ::-1]
    assert_bits(as_lists(indices.value)[:, :k], order.astype(np.uint32))
    assert_bits(as_lists(values.value)[:, :k], np.take_along_axis(lists, order, 1))
    assert np.isnan(as_lists(values.value)[:, k : 16 * written]).all()
    assert_bits(indices.value[:, written:], before[:, written:])


@pytest.mark.parametrize(("source", "result"), [(np.int32, np.float32), (np.float32, np.int32)])
def test_sequence_bounds(source, result):
    lengths = np.array([3, 1, 2, 130, 5, 1])
    # The last two ids are one number in fp32.
    ids = [1, 2, 0, 7, 2**24, 2**24 + (1 if source is np.int32 else 2)]
    bench, n = Workbench(), lengths.sum()
    x, y = bench.put(np.repeat(ids, lengths)[None].astype(source)), bench.empty(1, 2 * n, result)
    bench.do("pool", f"sequence_bounds {y.walk(f'{n},1,2:{n}'):dst} {x:src} partitions=1")
    bench.run()
    ends, is_padding = np.cumsum(lengths), np.equal(ids, 0)
    expected = np.stack([np.where(is_padding, n, ends - lengths), np.where(is_padding, -1, ends)]).repeat(lengths, 1)
    assert_bits(y.value, expected.reshape(1, -1).astype(result))


def test_the_positions_of_replaced_values():
    """The first row is the example in the NKI reference of `nc_match_replace8`."""
    a = np.array([[1, 2, 3, 4, 8, 8, 8, 8, 8, 8, 8], np.arange(11)[::-1]], np.float32)
    bench, wanted = Workbench(), np.array([[3, 8, 8, 8, 8, 8, 8, 8], np.arange(8)], np.float32)
    x, keys, positions = bench.put(a), bench.put(wanted), bench.empty(2, 8, np.uint16)
    bench.do("dve", f"load_match_values src={keys} dtype=f32 partitions=2")
    bench.do("dve", f"match_replace8 {x:dst} {x:src} value=-1.0 partitions=2")
    bench.do("dve", f"read_indices dst={positions} dtype=u16 count=8 partitions=2")
    bench.run()
    assert positions.value.tolist() == [[2, 10, 9, 8, 7, 6, 5, 4], [10, 9, 8, 7, 6, 5, 4, 3]]
    np.put_along_axis(a, positions.value.astype(int), -1, 1)
    assert_bits(x.value, a)

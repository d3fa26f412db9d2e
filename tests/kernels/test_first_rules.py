"""`neuronxcc.nki`: the rules of the vendor's loops, and values that must survive the layer's short cuts."""

import inspect

import neuronxcc.nki as nki
import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
import numpy as np
import opentrn
import pytest
from nki.isa import NkiValidationError

pytestmark = pytest.mark.filterwarnings("error")
X = np.arange(3 * 4 * 4, dtype=np.float32).reshape(3, 4, 4)


def output(shape):
    return nl.ndarray(shape, nl.float32, buffer=nl.shared_hbm)


def stored(*tiles):
    results = [output(tile.shape) for tile in tiles]
    for result, tile in zip(results, tiles, strict=True):
        nl.store(result, tile)
    return results


def used_after_its_loop(x):
    for i in nl.sequential_range(3):
        tile = nl.load(x[i])
    return stored(nl.exp(tile))  # Here.


def carried_by_a_variable(x):
    total = nl.zeros((4, 4), nl.float32)
    y = output(x.shape)
    for i in nl.sequential_range(3):
        total = total + nl.load(x[i])  # Here.
        nl.store(y[i], total)
    return y


def overwritten_in_each_round(x):
    last = nl.ndarray((4, 4), nl.float32)
    for i in nl.affine_range(3):
        for j in nl.sequential_range(2):
            last[:, 2 * j : 2 * j + 2] = nl.load(x[i, :, :2])  # Here.
    return stored(last)


def stored_in_each_round(x):
    y = output((4, 4))
    for i in nl.affine_range(3):
        nl.store(y, nl.load(x[i]))  # Here.
    return y


def read_from_the_round_before(x):
    chain = nl.load(x[0])
    for i in nl.affine_range(3):
        chain[:, i + 1] = nl.add(chain[:, i], 1.0)  # Here.
    return stored(chain)


@pytest.mark.parametrize(
    "rule, function",
    [
        ("tensor-outside-loop", used_after_its_loop),
        ("tensor-outside-loop", carried_by_a_variable),
        ("dependent-rounds", overwritten_in_each_round),
        ("dependent-rounds", stored_in_each_round),
        ("dependent-rounds", read_from_the_round_before),
    ],
)
def test_a_loop_that_the_vendor_runs_otherwise_is_not_portable(rule, function):
    with pytest.warns(opentrn.PortabilityWarning) as caught:
        compiled = nki.jit(function).compile(X)
    lines, first = inspect.getsourcelines(function)
    line = first + next(n for n, text in enumerate(lines) if "# Here." in text)
    assert [(each.message.rule, each.lineno) for each in caught] == [(rule, line)]
    with pytest.raises(opentrn.Error, match=rule):
        compiled.run(strict=True)


def test_sums_and_ordered_loops_are_portable():
    def kernel(x):
        added, largest, looped, last, once = (nl.zeros((4, 4), nl.float32) for _ in range(5))
        for i in nl.affine_range(3):
            tile = nl.ndarray((4, 4), nl.float32)
            for j in nl.sequential_range(i + 1):
                tile[...] = nl.load(x[j])
            added += tile
            largest[...] = nl.maximum(largest, tile)
            looped[...] = nl.loop_reduce(tile, np.add, [i])
            running = nl.loop_reduce(tile, np.add, [i])
            once[...] = nl.copy(tile, mask=i == 1)
        for i in nl.sequential_range(3):
            for j in nl.affine_range(4):
                last[:, j] = nl.load(x[i, :, j : j + 1])
        return stored(added, largest, looped, running, once, last)

    np.testing.assert_array_equal(nki.jit(kernel)(X), [X.sum(0), X[2], X.sum(0), X.sum(0), X[1], X[2]])


def test_a_loop_index_does_not_count_from_the_end():
    def kernel(x, is_masked):
        total = nl.zeros((4, 4), nl.float32)
        p, f = nl.mgrid[0:4, 0:4]
        for i in nl.affine_range(3):
            total += nl.load(x[i - 1, p, f], mask=i > 0 if is_masked else None)
            total[:, -1] += nl.load(x[i, :, -1])
        return stored(total)

    expected = X[:2].sum(0)
    expected[:, -1] += X[:, :, -1].sum(0)
    np.testing.assert_array_equal(nki.jit(kernel)(X, True), [expected])
    with pytest.raises(NkiValidationError, match="indices -1 to -1 are out of bounds for dimension 0 of `x`"):
        nki.jit(kernel)(X, False)


def test_a_result_in_a_list_outlives_its_assignment(capsys):
    def kernel(x):
        held = {}
        copy = nl.ndarray((4, 4), nl.float32)
        held["tile"] = nl.load(x[1])
        copy[...] = held["tile"]
        total = nl.zeros((4, 4), nl.float32, buffer=nl.psum)
        held["product"] = nisa.nc_matmul(copy, copy)
        total += held["product"]
        held["shown"] = nl.load(x[2])
        print(held["shown"])
        return stored(copy, held["tile"], total, held["product"])

    np.testing.assert_array_equal(nki.simulate_kernel(kernel, X), [X[1], X[1], X[1].T @ X[1], X[1].T @ X[1]])
    assert str(X[2]) in capsys.readouterr().out


def test_rows_that_a_transfer_skips_keep_their_first_value():
    def kernel(x, rows):
        tile = nl.full((4, 4), 7, nl.float32)
        nisa.dma_copy(dst=tile, src=x[nl.load(rows), nl.arange(4)[None, :]], oob_mode=nisa.oob_mode.skip)
        return stored(tile)

    [tile] = nki.jit(kernel)(X[0], np.array([[3], [99], [0], [99]], np.int32))
    np.testing.assert_array_equal(tile, [X[0, 3], [7] * 4, X[0, 0], [7] * 4])


def test_a_masked_gather_reads_its_own_partitions():
    def kernel(x, indices):
        result = nl.zeros(indices.shape, nl.float32)
        result[...] = nl.gather_flattened(nl.load(x), nl.load(indices), mask=nl.arange(64)[:, None] >= 32)
        return stored(result)

    x = np.arange(64 * 4, dtype=np.float32).reshape(64, 4)
    [result] = nki.jit(kernel)(x, np.full((64, 2), 3, np.uint32))
    np.testing.assert_array_equal(result, x[:, [3, 3]] * (np.arange(64) >= 32)[:, None])


def test_a_broadcast_row_sees_a_tile_that_was_placed_over_it():
    def kernel(x):
        place = ncc.sbuf.mod_alloc(base_addr=0)
        row, other = (nl.ndarray((1, 4), nl.float32, buffer=place) for _ in range(2))
        row[...] = nl.load(x[0, :1])
        before = nl.copy(row.broadcast_to((4, 4)))
        other[...] = nl.load(x[1, :1])
        return stored(before, nl.copy(row.broadcast_to((4, 4))))

    np.testing.assert_array_equal(nki.jit(kernel)(X), X[:2, [0] * 4])


def test_loop_reduce_keeps_a_declared_tile_through_an_outer_loop():
    def kernel(x):
        total = nl.ones((4, 4), nl.float32)
        for _ in nl.affine_range(2):
            for i in nl.affine_range(3):
                total = nl.loop_reduce(nl.load(x[i]), np.add, [i])
        return stored(total)

    np.testing.assert_array_equal(nki.jit(kernel)(X), [1 + 2 * X.sum(0)])


def test_a_mask_is_no_destination():
    def kernel(x):
        tile = nl.load(x[0])
        tile[nl.arange(4)[:, None] > 1] = 0
        return stored(tile)

    with pytest.raises(NkiValidationError, match="only an operand of a matmul"):
        nki.jit(kernel)(X)


def test_a_parameter_that_is_written_must_be_returned():
    def kernel(x: nt.mutable_tensor):
        nl.store(x[0], 0)
        return stored(nl.load(x[1]))

    with pytest.raises(NkiValidationError, match="writes the parameter `x`, so it must return it"):
        nki.jit(kernel)(X.copy())

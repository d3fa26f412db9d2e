"""NKI's views, transfers, addresses, loops on the chip and second core, against NumPy."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from ml_dtypes import bfloat16
from nki_bench import RNG, close, into, normal, on_tiles, run, same, to_hbm

jit = nki.jit(platform_target="trn2")
F32, SKIP = nl.float32, nisa.oob_mode.skip


def random_view(rng, first):
    """One step of a chain of views, for a tensor and for an array."""

    def step(tensor, array):
        dim = int(rng.integers(first, array.ndim))
        size, kind = array.shape[dim], rng.integers(4)
        if kind == 0:
            start, stride = int(rng.integers(size)), int(rng.choice([-2, -1, 1, 1, 2, 3]))
            key = (slice(None),) * dim + (slice(start, None, stride),)
            return tensor[key], array[key]
        if kind == 1:
            order = [*range(first), *(first + rng.permutation(array.ndim - first)).tolist()]
            return tensor.permute(order), array.transpose(order)
        if kind == 2 and size % 2 == 0:
            return tensor.reshape_dim(dim, (2, -1)), array.reshape(*array.shape[:dim], 2, -1, *array.shape[dim + 1 :])
        return tensor.expand_dim(dim).broadcast(dim, 2), np.expand_dims(array, dim).repeat(2, dim)

    return step


@pytest.mark.parametrize("on_chip", [False, True])
def test_random_chains_of_views(on_chip):
    x, expected = normal(5, 6, 4, 8), []

    @jit
    def kernel(data):
        results, rng, base = [], np.random.default_rng(1), nl.load(data) if on_chip else data
        for _ in range(60):
            tensor, array = base, x
            for _ in range(4):
                tensor, array = random_view(rng, int(on_chip))(tensor, array)
            results.append(to_hbm(nl.copy(tensor) if on_chip else tensor))
            expected.append(array)
        return results

    for result, wanted in zip(run(kernel, x), expected, strict=True):
        same(result, wanted)


@pytest.mark.filterwarnings("ignore:.*consecutive partitions")
def test_patterns_and_reinterpretation():
    def body(x):
        assert x.slice(1, 8, 24).get_pattern() == [[24, 64], [1, 16]] and x[32:, 8:].offset == 32 * 24 + 8
        return (
            x.ap([[24, 32], [4, 3], [1, 2]], offset=32 * 24 + 1),
            x.ap([[48, 32], [1, 24]]),
            x.ap([[48, 64], [2, 24]], offset=1, dtype=nl.bfloat16),
            x.rearrange(("p", ("h", "w")), ("p", "w", "h"), {"h": 4}),
            x[:, 2:4].view(nl.uint8),
        )

    x = normal(64, 24)
    expected = [x[32:].reshape(32, 6, 4)[:, :3, 1:3], x[::2], x.view(bfloat16)[:, 1::2]]
    expected += [x.reshape(64, 4, 6).transpose(0, 2, 1), x[:, 2:4].copy().view(np.uint8)]
    for result, wanted in zip(on_tiles(body, x), expected, strict=True):
        same(result, wanted)


@pytest.mark.parametrize("shape", [(129, 5), (5, 3, 127), (7, 2, 3, 16)])
def test_transposing_and_adding_transfers(shape):
    @jit
    def kernel(x):
        swapped = (shape[-1], *shape[1:-1], shape[0])
        total = into(shape, F32, nisa.dma_compute, [x, x, x[::-1]], nl.add, buffer=nl.shared_hbm)
        again = into((*swapped[:-1], 5), x.dtype, nisa.dma_transpose, nl.load(x[:5]))
        return to_hbm(into(swapped, x.dtype, nisa.dma_transpose, x)), to_hbm(again), total

    x = normal(*shape, dtype=np.float16)
    from_hbm, from_sbuf, total = run(kernel, x)
    same(from_hbm, x.swapaxes(0, -1))
    same(from_sbuf, x[:5].swapaxes(0, -1))
    same(total, 2 * x.astype(np.float32) + x[::-1])


def test_gather_scatter_and_skipping():
    @jit
    def kernel(table, indices):
        rows, index = nl.full((5, 3, 2), 9, F32), nl.load(indices)
        nisa.dma_copy(rows, table[:, :, 1:3].vector_select(0, index), oob_mode=SKIP)
        scattered = nl.ones(table.shape, F32, nl.shared_hbm)
        view = scattered.ap([[12, 5], [1, 6]], 2, vector_offset=index)
        nisa.dma_compute(view, [view, rows], nl.add, oob_mode=SKIP)
        return to_hbm(rows), scattered

    table, indices = normal(200, 3, 4), np.int32([[199], [-1], [0], [200], [77]])
    rows, scattered = run(kernel, table, indices)
    expected, updated = np.full((5, 3, 2), 9, np.float32), np.ones((200, 12), np.float32)
    expected[::2] = table[[199, 0, 77], :, 1:3]
    updated[[199, 0, 77], 2:8] += expected[::2].reshape(3, 6)
    same(rows, expected)
    same(scattered, updated.reshape(200, 3, 4))


def test_gathering_transpose_reads_indices_down_the_partitions():
    @jit
    def kernel(table, indices):
        rows = table.ap([[64, 256], [1, 64]], vector_offset=nl.load(indices))
        return to_hbm(into((64, 256), table.dtype, nisa.dma_transpose, rows))

    table, indices = normal(300, 64, dtype=bfloat16), RNG.integers(0, 300, (128, 2), np.uint32)
    same(run(kernel, table, indices), table[indices.T.reshape(-1)].T)


@jit
def select_twice(x, position):
    index = nl.load(position)
    tile = nl.load(x.select(0, index).permute((0, 3, 2, 1)))
    nisa.tensor_scalar(tile[:, index], tile[:, nl.ds(index, 1)], nl.multiply, 2.0)
    return to_hbm(tile)


def test_run_time_offsets():
    x = normal(4, 5, 2, 3, 4)
    expected = x[3].transpose(0, 3, 2, 1).copy()
    expected[:, 3] *= 2
    same(run(select_twice, x, np.int32([[3]])), expected)


@pytest.mark.parametrize("index", [4, -1, 2**30])
def test_an_offset_out_of_bounds_stops_the_run(index):
    with pytest.raises(opentrn.ProgramError, match='variable "x"'):
        select_twice(normal(4, 5, 2, 3, 4), np.int32([[index]]))


def test_tiles_at_the_same_address_are_the_same_memory():
    def body(x):
        first = nl.ndarray((64, 8), F32, address=(0, 64))
        second = nl.ndarray((32, 4), F32, address=(32, 80))
        products = [nl.ndarray((8, 8), F32, nl.psum, address=(0, 2048 * bank)) for bank in range(8)]
        nisa.tensor_copy(first, x)
        nisa.memset(second, 5)
        for product in products:
            nisa.nc_matmul(product, first, x)
        return first, nl.copy(products[7]), nl.matmul(x, x, transpose_x=True)

    x = normal(64, 8)
    expected = x.copy()
    expected[32:, 4:] = 5
    first, pinned, placed = on_tiles(body, x)
    same(first, expected)
    close(pinned, expected.T @ x, 1e-4)
    close(placed, x.T @ x, 1e-4)


@pytest.mark.parametrize("count", [-3, 0, 1, 5])
@pytest.mark.filterwarnings("ignore:.*memset cleared")
def test_loops_on_the_chip(count):
    @jit
    def kernel(x, bound):
        limit, total, doubled = (
            nisa.register_alloc(),
            nl.zeros((4, 4), F32, nl.psum),
            nl.zeros(x.shape, F32, nl.shared_hbm),
        )
        nisa.register_load(limit, bound)
        rounds = nl.zeros((1, 1), F32)

        def count_down(left):
            nisa.tensor_scalar(rounds, rounds, nl.add, 1.0)
            return left - 1

        for i in nl.dynamic_range(limit):
            rows = nl.load(x[nl.ds(i * 3, 3)])
            nisa.nc_matmul(total, rows, rows, accumulate=True)
            nl.store(doubled[nl.ds(i * 3, 3)], rows * 2)
            nl.while_loop(i, count_down)
        left = nisa.register_alloc(2)
        while left:
            nl.fori_loop(1, limit, count_down, step=2)
            nisa.register_move(left, left - 1)
        return to_hbm(total), doubled, to_hbm(rounds)

    x = normal(15, 4)
    total, doubled, rounds = run(kernel, x, np.int32([count]))
    used = x * (np.arange(15) < 3 * count)[:, None]
    close(total, used.T @ used, 1e-4)
    same(doubled, 2 * used)
    same(rounds, [[sum(range(count)) + 2 * len(range(1, count, 2))]])


def test_two_cores_exchange_tiles_and_share_hbm():
    @jit
    def kernel(x):
        core, other = nl.program_id(), 1 - nl.program_id()
        between, result = (nl.ndarray(x.shape, F32, nl.shared_hbm) for _ in range(2))
        own, received = nl.load(x[core]), nl.ndarray(x.shape[1:], F32)
        nisa.sendrecv(own, received, other, other, 0)
        nl.store(between[core], own - received * nl.num_programs())
        nisa.core_barrier(between, (0, 1))
        nisa.dma_copy(result[core], between[other])
        return result

    x = normal(2, 127, 5)
    same(run(kernel[2], x), x[::-1] - 2 * x)


def test_device_print(capsys):
    @jit
    def kernel(x):
        nl.device_print("before", x)
        for i in nl.dynamic_range(2):
            nl.device_print("row", nl.load(x[nl.ds(i, 1)]))

    assert kernel.compile(np.int32([[1, 2], [3, 4]])).run(check=True) is None
    assert capsys.readouterr().out == "before\n[[1 2]\n [3 4]]\nrow\n[[1 2]]\nrow\n[[3 4]]\n"


def test_the_sanitizer_sees_two_cores_write_the_same_bytes():
    @jit
    def kernel(x):
        result = nl.zeros(x.shape, F32, nl.shared_hbm)
        nisa.dma_copy(result[nl.program_id()], x[nl.program_id()])
        return result

    findings = kernel[2].compile(normal(2, 8)).check()
    assert findings.errors and "race" in str(findings) and "HLO" not in str(findings)


@pytest.mark.parametrize("stride", [0, -5, 1, 5])
def test_the_first_stride_of_a_gather_is_ignored(stride):
    @jit
    def kernel(x, index):
        return to_hbm(nl.load(x.ap([[stride, 3], [1, 5]], vector_offset=nl.load(index))))

    x = normal(7, 5)
    same(run(kernel, x, np.uint32([[6], [0], [2]])), x[[6, 0, 2]])


def test_random_values_in_hbm():
    values = jit(lambda: nl.rand((129, 4097), F32, nl.shared_hbm))()
    assert 0 <= values.min() and values.max() < 1 and abs(values.mean(1) - 0.5).max() < 0.03

"""What tensors and registers print under `nki.simulate`, against NumPy."""

import dataclasses
import io
import pdb

import ml_dtypes
import neuronxcc.nki as first
import neuronxcc.nki.isa as first_isa
import neuronxcc.nki.language as first_nl
import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from nki_bench import to_hbm
from opentrn.nki import _core

random = np.random.default_rng(0)
X = random.integers(-99, 99, (4, 6)).astype(np.float32)
NAN = np.float32("nan")


def printed(kernel, *args, cores=1):
    """The kernel takes a list for its texts."""
    texts = []
    nki.simulate(lambda *tensors: kernel(lambda value: texts.append(str(value)), *tensors))[cores](*args)
    return texts


def assert_shown(texts, *expected):
    assert [text.partition("\n")[2] for text in texts] == [str(np.asarray(values)) for values in expected]


@pytest.fixture
def looks(monkeypatch):
    made = []
    look = _core.look
    monkeypatch.setattr(_core, "look", lambda *args: made.append(args) or look(*args))
    return made


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int8])
def test_tiles_views_and_tensors_in_hbm(dtype):
    def kernel(show, x):
        tile = nl.load(x)
        for view in (x, x[1:, ::2], tile, tile[1::2, 5:0:-2], tile.reshape((4, 2, 3)).permute((0, 2, 1))):
            show(view)
        show(tile[:, :1].broadcast(1, 3))
        show(tile.view(nl.uint8))
        nisa.memset(tile[:, :2], 7)
        show(tile)
        return to_hbm(tile)

    x = X.astype(dtype)
    texts = printed(kernel, x)
    wide = X if dtype is ml_dtypes.bfloat16 else x
    views = [wide, wide[1:, ::2], wide, wide[1::2, 5:0:-2], wide.reshape(4, 2, 3).transpose(0, 2, 1)]
    assert_shown(texts, *views, wide[:, [0, 0, 0]], x.view(np.uint8), np.where(np.arange(6) < 2, 7, wide))
    assert texts[2].startswith(f"NkiTensor(shape=(4, 6), dtype={np.dtype(dtype).name}, buffer=sbuf)\n")


def test_each_call_shows_its_own_values_though_the_kernel_is_pure():
    @nki.jit
    def kernel(x):
        tile = nl.load(x)
        return to_hbm(tile), f"{tile:.2f}"

    assert kernel(X)[1] == "NkiTensor(shape=(4, 6), dtype=float32, buffer=sbuf)"
    for value in (7.5, 2.25):
        assert f"[{value:.2f} " in nki.simulate(kernel)(np.full_like(X, value))[1]
    assert "\n" not in kernel(X)[1]


def test_a_sum_in_psum_is_seen_part_way():
    def kernel(show, x):
        tile = nl.load(x)
        total = nl.ndarray((6, 6), nl.float32, nl.psum)
        show(total[:2, :2])
        for _ in range(2):
            nisa.nc_matmul(total, tile, tile)
            show(total[3:5, ::2])
        return to_hbm(nl.copy(total))

    part = (X.T @ X)[3:5, ::2]
    assert_shown(printed(kernel, X), np.full((2, 2), NAN), part, 2 * part)


def test_unwritten_parts_and_arguments_in_place():
    def kernel(show, x):
        nl.store(x, nl.add(nl.load(x), 1.0))
        show(x)
        tile = nl.ndarray(x.shape, x.dtype)
        result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(tile[:, :3], x[:, :3])
        nisa.dma_copy(result[:2], x[:2])
        show(tile)
        show(result)
        show(nl.ndarray((1, 2), nl.int32))

    x = X.copy()
    columns = np.where(np.arange(6) < 3, X + 1, NAN)
    rows = np.where(np.arange(4)[:, None] < 2, X + 1, NAN)
    assert_shown(printed(kernel, x), X + 1, columns, rows, [[-1, -1]])
    np.testing.assert_array_equal(x, X + 1)


def test_an_array_that_is_passed_twice_is_never_shown_as_two():
    def kernel(show, a, b):
        nl.store(a, nl.add(nl.load(a), 1.0))
        show(b)

    x = X.copy()
    early, late = printed(kernel, x, x)
    assert "not known" in early
    assert_shown([late], X + 1)


def test_registers_and_run_time_indices():
    def kernel(show, x, rows):
        register = nisa.register_alloc()
        nisa.register_load(register, rows[:1])
        show(f"{register} {register + 9:#x} {register!r}")
        show(x[register])
        show(x.vector_select(0, nl.load(rows)))
        return to_hbm(nl.load(x))

    number, *views = printed(kernel, X, np.array([[2], [0], [3]], np.int32))
    assert number == "2 0xb VirtualRegister(2)"
    assert_shown(views, X[2], X[[2, 0, 3]])


@pytest.mark.parametrize("rounds", [0, 3])
def test_loops_on_the_chip(rounds):
    def kernel(show, x, count):
        tile = nl.load(x)
        limit = nisa.register_alloc()
        nisa.register_load(limit, count)
        for _ in nl.dynamic_range(limit):
            for _ in nl.dynamic_range(2):
                tile += 1.0
            for inner in nl.dynamic_range(5, 7):
                tile += 10.0
                show(inner)
                show(tile)
        show(tile)
        return to_hbm(tile)

    index, inside, after = printed(kernel, X, np.array([[rounds]], np.int32))
    assert_shown([after], X + 22 * rounds)
    assert "first iteration" in inside
    if rounds:
        assert index == "5 (in the first iteration of the loop on the chip)"
        assert_shown([inside], X + 12)
    else:
        assert "does not come here" in inside


def test_two_cores():
    def kernel(show, x):
        core = nl.program_id(0)
        own = nl.load(x[2 * core : 2 * core + 2])
        theirs = nl.ndarray(own.shape, own.dtype)
        for _ in range(2):
            nisa.sendrecv(own, theirs, 1 - core, 1 - core, 0)
            show(theirs)
            own += 1.0
            show(own)
        result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(result[2 * core : 2 * core + 2], theirs)
        nisa.core_barrier(result, (0, 1))
        show(result)
        return result

    texts = printed(kernel, X, cores=2)
    assert all("may depend on the other core" in text for text in texts[:5:2])
    assert_shown(texts[1:5:2], X[:2] + 1, X[:2] + 2)
    assert_shown(texts[5:], X[:2], X[2:] + 1, X[:2] + 1, X[2:] + 2, np.roll(X, 2, 0) + 1)


def summed_over_ranks(show, x):
    tile = nl.load(x)
    own = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    total = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(own, tile)
    ncc.all_reduce(srcs=[own], dsts=[total], op=nl.add, replica_group=ncc.ReplicaGroup([[0, 1]]))
    summed = nl.load(total)
    show(nl.multiply(tile, 2.0))
    show(summed)
    return to_hbm(summed)


def test_a_rank_that_is_traced_alone_shows_only_what_is_its_own():
    for rank, (own, summed) in enumerate(opentrn.on_ranks(2, lambda rank: printed(summed_over_ranks, X + rank))):
        assert_shown([own], 2 * (X + rank))
        assert "may depend on the ranks" in summed


def test_all_ranks_together_show_everything():
    texts = []
    inputs = [((X + rank,), {}) for rank in range(2)]

    def kernel(x):
        texts.append(str(ncc.rank_id()))
        return summed_over_ranks(lambda tile: texts.append(str(tile)), x)

    nki.multi_rank_simulate(kernel, world_size=2, per_rank_inputs=inputs)
    assert texts[::3] == ["0", "1"]
    assert_shown(texts[1:3] + texts[4:], 2 * X, 2 * X + 1, 2 * (X + 1), 2 * X + 1)


@pytest.mark.parametrize("condition", [0, 5])
def test_branches_and_scalars(condition):
    def kernel(show, x, given):
        tile = nl.load(x)
        scalar = nisa.scalar_load(nl.load(given))
        show(repr(scalar))
        nl.if_else(scalar, lambda: show(nl.add(tile, 1.0)), lambda: show(nl.add(tile, 2.0)))
        return to_hbm(tile)

    number, first_branch, second_branch = printed(kernel, X, np.array([[condition]], np.int32))
    taken, other = (first_branch, second_branch) if condition else (second_branch, first_branch)
    assert number == f"NkiScalar({condition})"
    assert_shown([taken], X + (1 if condition else 2))
    assert other.endswith("the run does not come here")


def test_core_1_in_a_loop_of_exchanges():
    def kernel(show, x):
        core = nl.program_id(0)
        own = nl.load(x[2 * core : 2 * core + 2])
        theirs = nl.ndarray(own.shape, own.dtype)
        for _ in nl.dynamic_range(2):
            nisa.sendrecv(own, theirs, 1 - core, 1 - core, 0)
            own += theirs
            show(own)
        show(own)

    assert_shown(printed(kernel, X, cores=2)[2:], X[:2] + X[2:], 2 * (X[:2] + X[2:]))


def test_looking_changes_neither_the_neff_nor_random_numbers():
    def kernel(x, looks):
        drawn = nl.rand((4, 6), nl.float32)
        unused = nl.ndarray((4, 6), nl.float32, nl.psum)
        texts = [str(each) for each in (drawn, drawn, unused, x) if looks]
        return to_hbm(nl.add(drawn, nl.load(x))), to_hbm(drawn), texts

    simulated = nki.simulate(kernel)
    assert simulated.compile(X, True).neff == nki.jit(kernel).compile(X, False).neff
    for _ in range(2):
        _, drawn, texts = simulated(X, True)
        assert_shown(texts[:2], drawn, drawn)


@dataclasses.dataclass
class Holder:
    tile: object


@pytest.mark.parametrize(
    "mistake",
    [
        lambda tile: nisa.register_store(tile, nisa.register_alloc(1)),
        lambda tile: nl.device_print([Holder(tile), nisa.register_alloc(1)], tile),
        lambda tile: tile[tile:],
        lambda tile: tile.reshape([[tile]]),
    ],
)
def test_a_message_that_mentions_a_tile_does_not_look(mistake, looks):
    with pytest.raises(nisa.NkiValidationError, match=r"NkiTensor\(shape=\(4, 6\)"):
        nki.simulate(lambda x: mistake(nl.load(x)))(X)
    assert not looks


def test_a_pure_kernel_that_nobody_looks_at_is_traced_once(looks, monkeypatch):
    monkeypatch.setattr("sys.gettrace", lambda: None)
    kernel = nki.jit(lambda x: to_hbm(nl.load(x)))
    assert nki.simulate(kernel).compile(X)._program is nki.simulate(kernel).compile(X + 1)._program
    assert not looks


def test_a_fault_before_the_look_is_told_and_then_raised():
    texts = []

    def kernel(x):
        tile = nl.load(x[nl.ds(nisa.register_alloc(9), 1)])
        texts.append(repr(tile))
        return to_hbm(tile)

    with pytest.raises(opentrn.ProgramError):
        nki.simulate(kernel)(X)
    assert "cannot run up to here" in texts[0]


def test_pdb(monkeypatch):
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("p tile[1:3]\ncontinue\n"), stdout=output, nosigint=True, readrc=False)
    monkeypatch.setattr("sys.breakpointhook", debugger.set_trace)

    def kernel(x):
        tile = nl.load(x)
        breakpoint()
        return to_hbm(tile)

    np.testing.assert_array_equal(nki.simulate(kernel)(X), X)
    assert str(X[1:3]) in output.getvalue()


def test_the_vendors_variable_simulates_every_call(monkeypatch):
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    assert_shown([nki.jit(lambda x: (to_hbm(nl.load(x)), repr(x)))(X)[1]], X)


def test_the_first_generation():
    texts = []

    @first.jit
    def kernel(x, looks):
        def show(*views):
            texts.extend(str(view) for view in views if looks)

        result = first_nl.ndarray((6, 6), x.dtype, buffer=first_nl.shared_hbm)
        blocks = first_nl.full((2, first_nl.par_dim(4), 6), 3, x.dtype)
        total = first_nl.zeros((6, 6), np.float32, buffer=first_nl.psum)
        blocks[1] = first_nl.load(x)
        show(x[1:3], blocks, total)
        total += first_isa.nc_matmul(blocks[1], blocks[1])
        row, column = first_nl.mgrid[0:4, 0:8]
        show(total, blocks[1, row, column], first_nl.load(x[row, column], mask=column < 6))
        first_nl.store(result, total)
        return result

    np.testing.assert_array_equal(first.simulate_kernel(kernel, X, True), X.T @ X)
    padded = np.pad(X, [(0, 0), (0, 2)], constant_values=NAN)
    assert_shown(texts, X[1:3], [np.full_like(X, 3), X], np.zeros((6, 6), "f4"), X.T @ X, padded, padded)
    simulated = first.jit(kernel, mode="simulation")
    assert simulated.compile(X, True).neff == simulated.compile(X, False).neff
    kernel(X, True)
    assert "\n" not in texts[-1]

"""`nki.collectives` and `opentrn.on_ranks`, against NumPy."""

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from harness import EXAMPLES
from nki_bench import hbm, to_hbm

GROUPS = [[0, 2, 4], [5, 3, 1]]
X = [np.arange(30, dtype=np.float32).reshape(6, 5) * (-2) ** rank for rank in range(6)]


@nki.jit
def in_hbm(x, group):
    y = [hbm(6, 5), hbm(6, 2), hbm(18, 5), hbm(2, 5), hbm(6, 5), hbm(6, 5), hbm(6, 5), hbm(6, 5)]
    ncc.all_reduce([x, x[:, 1:3]], y[:2], group, nl.add)
    ncc.all_gather([x], [y[2]], group, 0)
    ncc.reduce_scatter([x], [y[3]], group, 0, nl.maximum)
    ncc.all_to_all([x], [y[4]], group, 0)
    ncc.collective_permute([x], [y[5]], [(rank, (rank + 1) % 6) for rank in range(6)])
    ncc.collective_permute_implicit([[x]], [[y[6]]], group)
    ncc.collective_permute_implicit_reduce([[x]], [[y[6]]], [[y[7]]], group, nl.add)
    return y


@pytest.mark.parametrize("cores", [1, 2])
def test_tensors_in_hbm(cores):
    results = opentrn.on_ranks(6, lambda rank: in_hbm[cores](X[rank], ncc.ReplicaGroup(GROUPS)), algorithm="ring")
    for group in GROUPS:
        x = [X[rank] for rank in group]
        for n, rank in enumerate(group):
            own = slice(2 * n, 2 * n + 2)
            expected = [sum(x), sum(x)[:, 1:3], np.concatenate(x), np.max(x, 0)[own]]
            expected += [np.concatenate([each[own] for each in x]), X[rank - 1], x[n - 1], x[n - 1] + x[n - 2]]
            for got, value in zip(results[rank], expected, strict=True):
                np.testing.assert_array_equal(got, value)


@nki.jit
def in_sbuf(x, table):
    group, tile = ncc.ReplicaGroup(GROUPS), nl.load(x)
    y = [nl.ndarray(shape, x.dtype, nl.sbuf) for shape in [(6, 5), (18, 5), (6, 15), (2, 5), (1, 4), (1, 4)]]
    ncc.all_reduce([tile], [y[0]], group, nl.minimum)
    ncc.all_gather([tile], [y[1]], group, 0)
    ncc.all_gather([tile], [y[2]], group, 1)
    ncc.reduce_scatter([tile], [y[3]], group, 0, nl.add)
    ranks = [ncc.rank_id(), ncc.collective_permute_implicit_current_processing_rank_id(2, group)]
    for row, rank in zip(y[4:], ranks, strict=True):
        nisa.dma_copy(dst=row, src=table.ap([[4, 1], [1, 4]], scalar_offset=rank, indirect_dim=0))
    return [to_hbm(each) for each in y]


def test_tiles_in_sbuf_and_rank_numbers():
    table = np.arange(24, dtype=np.float32).reshape(6, 4)
    results = opentrn.on_ranks(6, lambda rank: in_sbuf(X[rank], table))
    for group in GROUPS:
        x = [X[rank] for rank in group]
        for n, rank in enumerate(group):
            expected = [np.min(x, 0), np.vstack(x), np.hstack(x), sum(x)[2 * n : 2 * n + 2]]
            for got, value in zip(results[rank], [*expected, table[[rank]], table[[group[n - 2]]]], strict=True):
                np.testing.assert_array_equal(got, value)


@nki.jit
def variable(function, x, y, rows, **flags):
    function([x], [y], ncc.ReplicaGroup([[0, 1]]), rows, **flags)
    return y, rows


@pytest.mark.filterwarnings("ignore:.*on a chip this needs")
@pytest.mark.parametrize(
    ("function", "flags", "first", "counts"),
    [
        (ncc.all_to_all_v, {}, [2, 9, 9, 9, 12, 13, 9, 9], [1, 2]),
        (ncc.all_to_all_v, {"has_rdispls": True, "recv_counts_known": True}, [12, 13, 9, 9, 9, 9, 9, 2], [5, 5]),
        (ncc.all_gather_v, {}, [2, 9, 9, 9, 12, 13, 9, 9], [1, 2]),
    ],
)
def test_counts_that_only_the_run_knows(function, flags, first, counts):
    def run(rank):
        rows = np.uint32([[1 + rank, 0], [2, 0], [5, 5], [7, 0]])
        return variable(function, np.arange(4, dtype=np.int32) + 10 * rank, np.full(8, 9, np.int32), rows, **flags)

    (y, rows), (other, _) = opentrn.on_ranks(2, run)
    assert (y.tolist(), rows[2].tolist()) == (first, counts)
    assert other.tolist() == (first if function is ncc.all_gather_v else [9] * 8)


@pytest.mark.filterwarnings("ignore:.*on a chip this needs")
def test_counts_that_do_not_fit_are_the_programs_fault():
    def run(rows):
        x, y = np.zeros(8, np.int32), np.zeros(8, np.int32)
        opentrn.on_ranks(2, lambda _: variable(ncc.all_to_all_v, x, y.copy(), np.uint32(rows)))

    with pytest.raises(opentrn.ProgramError, match=r"sends rank 1 elements 7\.\.9 of a buffer of 8"):
        run([[1, 2], [0, 7], [0, 0]])
    with pytest.raises(opentrn.ProgramError, match="rank 0 sends 5 elements, but only 4 fit"):
        run([[5, 0], [0, 0], [0, 0]])


def test_mistakes_are_named():
    with pytest.raises(opentrn.InputError, match="for 6 ranks, but runs on 1"):
        in_hbm(X[0], ncc.ReplicaGroup(GROUPS))
    with pytest.raises(opentrn.InputError, match=r"2 tensors of shape \(6, 5\) do not make one of \(18, 5\)"):
        in_hbm(X[0], ncc.ReplicaGroup([[0, 1]]))
    with pytest.raises(opentrn.InputError, match="overlapping"):
        ncc.ReplicaGroup([[0, 1], [1, 2]])


def test_a_model_runs_many_times_and_an_exception_stops_every_rank():
    model = opentrn.load(EXAMPLES / "all_reduce.tasm")

    def twice(rank):
        return model.run([model.run([np.full(1024, 1 / (rank - 4), np.float32)])["sum"]])

    assert [each["rank"].item() for each in opentrn.on_ranks(4, twice)] == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError) as caught:
        opentrn.on_ranks(6, twice)
    assert caught.value.__notes__ == ["on rank 4"]

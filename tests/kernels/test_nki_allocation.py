"""Where tiles go, and what may overlap: kernels that crowd PSUM, pin addresses, loop or ask for an order."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from harness import opentrn as command
from nki_bench import close, hbm, normal, ps, run, same, sb, to_hbm

pytestmark = pytest.mark.filterwarnings("error::opentrn.nki.SpillWarning")


def integers(*shape):
    """Small enough that every sum of products is exact, in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(np.float32)


def instructions(compiled, folder):
    compiled.save(folder / "kernel.neff")
    text = command("disasm", folder / "kernel.neff").stdout
    return [line.strip() for line in text.splitlines()]


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize("count", [9, 20])
@pytest.mark.parametrize("rounds", [0, 3], ids=["unrolled", "on the chip"])
def test_more_live_accumulators_than_banks(target, count, rounds):
    @nki.jit(platform_target=target)
    def kernel(a, b):
        a, b = nl.load(a), nl.load(b)
        sums = [ps(128, 512) for _ in range(count)]
        for n, total in enumerate(sums):
            nisa.nc_matmul(total, a[:, n], b[:, 0])
        for _ in nl.dynamic_range(rounds) if rounds else [0]:
            for k in (1, 2):
                for n, total in enumerate(sums):
                    nisa.nc_matmul(total, a[:, n], b[:, k])
        return [to_hbm(total) for total in sums]

    a, b = integers(16, count, 128), integers(16, 3, 512)
    with pytest.warns(nki.SpillWarning, match=r"9 live tiles take 18432 bytes(?s:.*)float32\[128, 512\]"):
        results = run(kernel, a, b)
    same(np.stack(results), np.einsum("knm,kc->nmc", a, b[:, 0] + max(rounds, 1) * (b[:, 1] + b[:, 2])))


def test_a_spilled_accumulator_keeps_a_group_for_each_band_of_partitions():
    @nki.jit(platform_target="trn2")
    def kernel(a, b):
        a, b = nl.load(a), nl.load(b)
        sums = [ps(128, 7) for _ in range(10)]
        for k in range(3):
            for rows in (np.s_[:64], np.s_[64:]):
                for total in sums:
                    nisa.nc_matmul(total[rows], a[:, rows], b[:, k])
        return [to_hbm(total) for total in sums]

    a, b = integers(5, 128), integers(5, 3, 7)
    with pytest.warns(nki.SpillWarning):
        same(np.stack(run(kernel, a, b)), np.stack([a.T @ b.sum(1)] * 10))


def test_tiles_stay_on_the_chip_through_a_loop_beside_pinned_ones(tmp_path):
    @nki.jit(platform_target="trn2")
    def kernel(x):
        pinned, total = sb(128, 128, address=(0, 4096)), ps(128, 128)
        nisa.dma_copy(pinned, x)
        twice = nl.add(pinned, pinned)
        nisa.nc_matmul(total, pinned, twice)
        for _ in nl.dynamic_range(3):
            nisa.nc_matmul(total, pinned, twice)
        return to_hbm(total)

    x = integers(128, 128)
    same(run(kernel, x), 8 * x.T @ x)
    assert sum(line.startswith("trigger") for line in instructions(kernel.compile(x), tmp_path)) == 2


def test_tiles_take_the_addresses_of_pinned_ones_that_are_dead():
    @nki.jit(platform_target="trn2")
    def kernel(x):
        results = []
        for address in (60_000, 0, 100_000):
            pinned = sb(1, 25_000, address=(0, address))
            nisa.dma_copy(pinned, x[:, :25_000])
            results.append(to_hbm(pinned))
            results.append(to_hbm(nl.load(x)))
        return results

    x = normal(1, 50_000)
    for n, result in enumerate(run(kernel, x)):
        same(result, x if n % 2 else x[:, :25_000])


@pytest.mark.parametrize("buffer", [nl.sbuf, nl.psum], ids=["sbuf", "psum"])
def test_a_pinned_tile_has_what_pinned_ones_left_and_is_poison_elsewhere(buffer):
    @nki.jit(platform_target="trn2")
    def kernel(columns):
        def crowd():
            for _ in range(3):
                nl.ones((1, 3584 if buffer is nl.psum else 50_000), nl.float32, buffer)

        nl.ones((1, 4096 if buffer is nl.psum else 57_000), nl.float32, buffer)
        nisa.memset(sb(1, 4, buffer=buffer, address=(0, 0)), 2.0)
        crowd()
        return to_hbm(sb(1, columns, buffer=buffer, address=(0, 0)))

    same(run(kernel, 4), np.full((1, 4), 2))
    same(kernel.compile(40).run(check=False), [[2] * 4 + [np.nan] * 36])
    with pytest.raises(opentrn.ProgramError, match="uninitialized data reaches"):
        kernel(40)


def test_a_tensor_in_hbm_keeps_its_data_from_round_to_round():
    @nki.jit(platform_target="trn2")
    def kernel(x):
        kept, result = sb(1, 8, buffer=nl.private_hbm), hbm(1, 8)
        for _ in nl.dynamic_range(2):
            nisa.dma_copy(result, kept)
            nisa.dma_copy(kept, x)
            other = sb(1, 8, buffer=nl.private_hbm)
            nl.store(other, nl.zeros((1, 8), nl.float32))
        return result

    x = normal(1, 8)
    # The saved NEFF is the one that reuses HBM.
    (result,) = opentrn.load(kernel.compile(x).neff).run({"x": x}).values()
    same(result, x)


@nki.jit(platform_target="trn2")
def softmax_rows(q, k, skewed):
    """The next block's products need nothing from this block's transposes, but for banks."""
    q, k, result = nl.load(q), nl.load(k), hbm(1024, 1024)

    def weights(row):
        scores = sb(128, 1024)
        for j in (0, 512):
            part = ps(128, 512)
            nisa.nc_matmul(part, q[:, row : row + 128], k[:, j : j + 512])
            nisa.tensor_copy(scores[:, j : j + 512], part)
        shift, result = sb(128, 1), sb(128, 1024)
        nisa.tensor_reduce(shift, nl.maximum, scores, axis=1, negate=True)
        nisa.activation(result, nl.exp, scores, bias=shift)
        return result

    ahead = weights(0) if skewed else None
    for row in range(0, 1024, 128):
        now = ahead if skewed else weights(row)
        ahead = weights(row + 128) if skewed and row < 896 else None
        turned = sb(128, 8, 128)
        for j in range(8):
            part = ps(128, 128)
            nisa.nc_transpose(part, now[:, j * 128 : (j + 1) * 128])
            nisa.tensor_copy(turned[:, j], part)
        nl.store(result[row : row + 128], turned.reshape((128, 1024)))
    return result


def test_iterations_overlap_as_if_they_were_skewed_by_hand():
    q, k = normal(2, 128, 1024) / 4
    same(run(softmax_rows, q, k, False), run(softmax_rows, q, k, True))
    written, skewed = (softmax_rows.profile(q, k, skewed).total_ns for skewed in (False, True))
    assert written < 1.1 * skewed


@pytest.mark.parametrize("is_ordered", [False, True])
def test_activations_that_share_tables_run_together_unless_they_are_ordered(is_ordered, tmp_path):
    @nki.jit(platform_target="trn2")
    def kernel(x):
        x, result = nl.load(x), sb(128, 12, 64)

        def apply():
            for n in range(12):
                nisa.activation(result[:, n], nl.sigmoid if n % 2 else nl.exp, x)

        if is_ordered:
            with nl.no_reorder():
                apply()
        else:
            apply()
        return to_hbm(result)

    x = normal(128, 64)
    close(run(kernel, x), np.stack([np.exp(x), 1 / (1 + np.exp(-x))] * 6, 1))
    loads = sum(line.startswith("load_tables") for line in instructions(kernel.compile(x), tmp_path))
    assert loads == (12 if is_ordered else 2)


def in_a_loop(before, body, rounds=3, after="", target="trn3"):
    """The left half of a bank of PSUM after some steps, as a multiple of one product."""

    @nki.jit(platform_target=target)
    def kernel(x, before, body, after):
        tile = nl.load(x)
        bank = ps(32, 64)
        left = bank[:, :32]
        steps = {
            "begin": lambda: nisa.nc_matmul(left, tile, tile, accumulate=False),
            "add": lambda: nisa.nc_matmul(left, tile, tile, accumulate=True),
            "either": lambda: nisa.nc_matmul(left, tile, tile),
            "zero": lambda: nisa.memset(left, 0),
            "double": lambda: nisa.tensor_scalar(left, left, nl.multiply, 2.0),
            "rival": lambda: nisa.nc_matmul(bank[:, 32:], tile, tile, accumulate=False),
            "transpose": lambda: nisa.nc_transpose(bank[:, 32:], tile, engine=nisa.engine.tensor),
        }
        for step in before.split():
            steps[step]()
        for _ in nl.dynamic_range(rounds):
            for step in body.split():
                steps[step]()
        for step in after.split():
            steps[step]()
        return to_hbm(nl.copy(left))

    (multiple,) = np.unique(kernel(np.ones((32, 32), np.float32), before, body, after) / 32)
    return multiple


@pytest.mark.parametrize(
    ("before", "body", "after", "rounds", "multiple"),
    [
        ("begin", "add", "add", 3, 5),
        ("begin", "rival add", "", 3, 4),
        ("begin", "add rival add", "", 3, 7),
        ("begin", "add double", "", 3, 22),
        ("zero", "add rival zero", "add", 3, 1),
        ("", "begin add rival", "", 3, 2),
        ("begin rival", "begin", "add", 3, 2),
        ("begin rival", "begin", "add", 0, 2),
    ],
)
def test_a_sum_passes_through_the_rounds_of_a_loop(before, body, after, rounds, multiple):
    assert in_a_loop(before, body, rounds, after) == multiple


@pytest.mark.parametrize(
    ("before", "body", "why"),
    [
        ("begin", "add rival", "same bank"),
        ("begin", "add transpose", "same bank"),
        ("zero", "add rival", "same bank"),
        ("begin", "either double", "another instruction overwrites"),
    ],
)
def test_a_sum_that_a_round_would_lose_is_refused(before, body, why):
    with pytest.raises(nisa.NkiValidationError, match=f"from the previous iteration.*{why}"):
        in_a_loop(before, body)

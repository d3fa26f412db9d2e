"""The ways to call a kernel of `neuronxcc.nki`: on grids and ranks, simulated, timed and profiled."""

from pathlib import Path

import neuronxcc.nki as nki
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.nccl as nccl
import neuronxcc.nki.typing as nt
import numpy as np
import opentrn
import pytest
from first_bench import output, stored, tiled_matmul, whole_numbers
from nki.isa import NkiValidationError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("grid, cores", [((4, 3), 1), ((nl.nc(2) * 2, 3), 2), ((nl.spmd_dim(2, nl.nc(2)), 3), 2)])
def test_launch_grids(grid, cores):
    @nki.jit
    def kernel(x):
        result = output(x.shape)
        i, j = nl.program_id(0), nl.program_id(1)
        assert (nl.program_ndim(), nl.num_programs(), nl.num_programs(axes=1)) == (2, 12, 3)
        nl.store(result[i, j], nl.load(x[i, j]) + (10 * i + j))
        return result

    x = whole_numbers(4, 3, 2, 5)
    np.testing.assert_array_equal(kernel[grid](x), x + np.add.outer([0, 10, 20, 30], [0, 1, 2])[..., None, None])
    assert kernel[grid].compile(x).model.cores == cores


def test_a_reduction_over_two_cores():
    @nki.jit
    def kernel(x):
        result = output(x.shape)
        nl.store(result[nl.program_id(0)], nl.all_reduce(nl.load(x[nl.program_id(0)]), np.add, 0))
        return result

    x = whole_numbers(2, 8, 8)
    np.testing.assert_array_equal(kernel[nl.nc(2)](x), [x.sum(0)] * 2)
    with pytest.raises(NkiValidationError, match="not supported.*same core"):
        kernel[2](x)


def test_results_in_arguments():
    @nki.trace
    def increment(source, target):
        nl.store(target, nl.load(source) + 1)

    def in_place(x: nt.mutable_tensor):
        increment(x, x)
        return x

    x, y = whole_numbers(3, 3), np.zeros((3, 3), "f4")
    nki.simulate_kernel(increment, x, y)
    np.testing.assert_array_equal(nki.baremetal(in_place)(y), x + 2)


def test_a_kernel_follows_its_globals():
    factors = [2.0]
    kernel = nki.jit(lambda x: stored(nl.load(x) * factors[0]))
    x = whole_numbers(2, 2, low=1)
    first = kernel(x)
    factors[0] = 3.0
    np.testing.assert_array_equal([first, kernel(x)], [2 * x, 3 * x])


def test_benchmark_and_profile_say_that_they_model(tmp_path, capfd):
    left, right = whole_numbers(256, 128), whole_numbers(256, 512)
    timed = nki.benchmark(warmup=1, iters=2, save_neff_name=tmp_path / "k.neff")(tiled_matmul)
    np.testing.assert_array_equal(timed[1](left, right), left.T @ right)
    latency = timed.benchmark_result.nc_latency.get_latency_percentile(99)
    assert latency == pytest.approx(opentrn.load(tmp_path / "k.neff").profile().total_ns / 1000, abs=1e-3)
    assert "modelled" in capfd.readouterr().err
    assert timed(nt.tensor[[512, 128], nl.float32], nt.tensor[[512, 512], nl.float32]) is None
    assert timed.benchmark_result.nc_latency.get_latency_percentile(50) > latency
    profiled = nki.profile(tiled_matmul, working_directory=str(tmp_path / "p"), num_execs=4, profile_nth=2)
    profiled(left, right)
    assert {path.name for path in (tmp_path / "p").rglob("*.*")} == {
        "file.neff",
        *(f"profile_exec_{n}{end}" for n in (2, 4) for end in (".ntff", "_profile_full.json")),
    }
    with pytest.raises(NkiValidationError, match="exists already"):
        profiled(left, right)


def test_a_profile_names_the_line_of_an_instruction_that_waited():
    def kernel(x):
        tile = nl.ndarray(x.shape, x.dtype)
        inverse = nisa.reciprocal(nl.load(x))
        tile[...] = inverse
        return stored(tile)

    sources = nki.jit(kernel).profile(np.ones((128, 2048), "f4"))["costliest_sources"]
    assert sources[0]["source"].endswith(f"{Path(__file__).name}:{kernel.__code__.co_firstlineno + 2}")


def test_collectives():
    groups = [[0, 1]]

    @nki.jit
    def kernel(x):
        total, joined, part, swapped, passed = (output((4, n)) for n in (6, 12, 3, 6, 6))
        nccl.all_reduce(op=np.add, srcs=[x], dsts=[total], replica_groups=groups)
        nccl.all_gather(srcs=[x], dsts=[joined], replica_groups=groups, all_gather_dim=1)
        nccl.reduce_scatter(op=np.add, srcs=[x], dsts=[part], replica_groups=groups, reduce_scatter_dim=1)
        nccl.all_to_all(np.add, [x], [swapped], groups, 1, 1)
        nccl.collective_permute(dst=passed[:, :], src=x, source_target_pairs=[(0, 1), (1, 0)])
        return total, joined, part, swapped, passed

    x = whole_numbers(2, 4, 6)
    for rank, results in enumerate(opentrn.on_ranks(2, lambda rank: kernel(x[rank]))):
        own = x[:, :, 3 * rank : 3 * rank + 3]
        for actual, wanted in zip(
            results, [x.sum(0), np.hstack(x), own.sum(0), np.hstack(own), x[1 - rank]], strict=True
        ):
            np.testing.assert_array_equal(actual, wanted)

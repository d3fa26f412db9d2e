"""What NKI 0.7 and 0.8 added, apart from scalars and grids, against NumPy."""

import ml_dtypes
import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki.compiler import Allocation, CompileConfig, OptLevel, SpecializationConfig
from nki_bench import RNG, close, hbm, into, normal, on_tiles, run, same, saying, sb, to_hbm

pytestmark = pytest.mark.filterwarnings("error", "ignore:on a chip this needs")


def doubled(x):
    assert x.buffer == nl.hbm
    assert x.buffer == nl.shared_hbm != nl.private_hbm
    assert nl.ndarray((4,), nl.int32, nl.hbm).buffer == nl.private_hbm
    nl.profiler_region_open("all", color="#4CAF50")
    result = to_hbm(nl.multiply(nl.load(x), 2.0))
    nl.profiler_region_close()
    return result


def test_execute_takes_a_plain_function():
    x = normal(4, 4)
    same(nki.execute(doubled, x=x), 2 * x)


def test_configurations_are_checked_and_change_no_result():
    linear = CompileConfig(allocation=Allocation.LINEAR, scheduling=True, opt_level=OptLevel.O2)
    inner = nki.jit(compile_config=linear)(doubled)
    x = normal(4, 4)
    same(nki.jit(lambda x: inner(x), compile_config=linear)(x), 2 * x)
    with pytest.raises(nisa.NkiValidationError, match="called from inside another kernel"):
        nki.jit(lambda x: inner(x))(x)
    with pytest.warns(nki.ConstraintWarning, match="`compile_config` differs"):
        nki.jit(lambda x: inner(x), specialization_config=SpecializationConfig(allow_nested_config_override=True))(x)
    with pytest.raises(ValueError, match="needs allocation"):
        CompileConfig(scheduling=True)
    with pytest.raises(TypeError, match="must be an nki.compiler.Allocation"):
        CompileConfig(allocation="linear")


def summed(x, groups):
    src, dst = sb(*x.shape, buffer=nl.private_hbm), hbm(*x.shape)
    nisa.dma_copy(src, x)
    ncc.all_reduce([src], [dst], groups, nl.add)
    return dst


@pytest.mark.parametrize("launch", [nki.multi_rank_simulate, nki.multi_rank_execute])
def test_several_ranks(launch):
    groups = ncc.ReplicaGroup.from_partition_op(4, ncc.rg_partition_op.mod, 2)
    assert groups == ncc.ReplicaGroup([[0, 2], [1, 3]])
    x = normal(4, 8, 8)
    results = launch(summed, world_size=4, per_rank_inputs={n: ((x[n],), {"groups": groups}) for n in range(4)})
    same(np.stack(results), np.tile(x[:2] + x[2:], (2, 1, 1)))


def test_ranks_that_differ_or_fail():
    groups = ncc.ReplicaGroup([[0, 1]])
    with pytest.raises(nisa.NkiValidationError, match="the arguments of rank 1"):
        nki.multi_rank_simulate(summed, world_size=2, per_rank_inputs=[((normal(n, 4), groups), {}) for n in (2, 3)])
    with pytest.raises(nisa.NkiValidationError, match="one entry for each rank"):
        nki.multi_rank_simulate(summed, world_size=2, per_rank_inputs=[((), {})])

    def row(x, index):
        return to_hbm(nl.load(x[nl.ds(nl.load(index), 1)]))

    inputs = [((normal(4, 4), np.int32([[index]])), {}) for index in (1, 9)]
    with pytest.raises(nki.MultiRankExecutionError) as caught:
        nki.multi_rank_execute(row, world_size=2, per_rank_inputs=inputs)
    assert list(caught.value.rank_failures) == [1]


def test_a_variable_collective_is_prepared_before_its_source_is_filled():
    def kernel(x, metadata):
        src, counts = nl.empty_like(x, buffer=nl.private_hbm), nl.empty_like(metadata)
        dst = nl.zeros((8,), x.dtype, nl.shared_hbm)
        nisa.dma_copy(counts, metadata)
        prepared = ncc.all_to_all_v_prepare([src], [dst], ncc.ReplicaGroup([[0, 1]]), counts)
        nisa.dma_copy(src, x)
        ncc.all_to_all_v_trigger(prepared)
        return dst, counts

    x = normal(2, 8)
    metadata = np.uint32([[[1, 3], [0, 4], [0, 0]], [[2, 4], [1, 4], [0, 0]]])
    first, second = nki.multi_rank_execute(
        kernel, world_size=2, per_rank_inputs=[((x[n], metadata[n]), {}) for n in (0, 1)]
    )
    same(first[0], np.float32([x[0, 0], 0, 0, 0, *x[1, 1:3], 0, 0]))
    same(second[0], np.float32([*x[0, 4:7], 0, *x[1, 4:]]))
    same(np.stack([first[1][2], second[1][2]]), [[1, 2], [3, 4]])


@pytest.mark.parametrize(("op", "reference"), [(nl.add, np.add), (nl.maximum, np.maximum), (nl.minimum, np.minimum)])
@pytest.mark.parametrize("buffer", [nl.sbuf, nl.private_hbm])
def test_the_cores_reduce_what_they_exchange(op, reference, buffer, monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")

    @nki.jit
    def kernel(x):
        core = nl.program_id()
        ours, result = (sb(*x.shape[1:], buffer=buffer) for _ in range(2))
        nisa.dma_copy(ours, x[core])
        nki.lnc.sendrecv_compute(ours, result, 1 - core, 1 - core, op)
        y = hbm(*x.shape)
        nisa.dma_copy(y[core], result)
        return y

    x = normal(2, 50, 99)
    same(run(kernel, x), np.stack(2 * [reference(*x)]))


def test_brackets_come_before_the_environment(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    kernel = nki.jit(lambda: to_hbm(nl.full((1, 1), nl.num_programs(), nl.int32)))
    same(kernel[1](), [[1]])


@pytest.mark.parametrize(("n", "k"), [(42, 8), (30_000, 600), (17, 17)])
def test_sorted_topk(n, k):
    columns = -(-n // 16)

    def body(src):
        values, indices = sb(32, k, dtype=nl.bfloat16), sb(32, k, dtype=nl.uint32)
        nisa.topk(values, indices, src, n, sorted=True)
        return values[:, : -(-k // 16)], indices[:, : -(-k // 16)]

    def lists(tile):
        return tile.reshape(2, 16, -1).transpose(0, 2, 1).reshape(2, -1)

    src = normal(32, columns, dtype=ml_dtypes.bfloat16)
    # The last column has places past `k`.
    with pytest.warns(RuntimeWarning, match="NaN"):
        values, indices = (lists(result)[:, :k] for result in on_tiles(body, src))
    given = lists(src)[:, :n].astype(np.float32)
    same(values.astype(np.float32), -np.sort(-given)[:, :k])
    same(np.take_along_axis(given, indices, 1), values.astype(np.float32))
    assert all(len(set(row)) == k for row in indices)


def test_log1p_keeps_small_values():
    x = np.concatenate([s * np.geomspace(1e-30, 0.99, 200) for s in (1, -1)] + [np.geomspace(1, 1e15, 100)])
    x = x.reshape(5, 100).astype(np.float32)

    def body(x):
        by_activation = into(x.shape, nl.float32, nisa.activation, nl.log1p, x, engine=nisa.engine.gpsimd)
        return (
            nl.log1p(x),
            by_activation,
            into(x.shape, nl.float32, nisa.activate2, nl.log1p, x, 1, 0, nl.multiply, nl.add),
        )

    for result in on_tiles(body, x, target="trn3"):
        np.testing.assert_allclose(result, np.log1p(x.astype(np.float64)), rtol=3e-5)


def test_new_reductions():
    def body(a, b, bits):
        total = sb(40, 1)
        results = [sb(40, 9), sb(40, 9)]
        steps = (a, nl.multiply, 2.0, nl.add, b)
        nisa.scalar_tensor_tensor(results[0], *steps, reduce_op=nl.add)
        nisa.scalar_tensor_tensor(
            results[1], *steps, reduce_cmd=nisa.reduce_cmd.reduce, reduce_op=nl.add, reduce_res=total
        )
        parity = into((1, 9), nl.int32, nisa.tensor_partition_reduce, nl.bitwise_xor, bits)
        return results[1], total, nl.mean(a, axis=0), parity

    a, b, bits = normal(40, 9), normal(40, 9), RNG.integers(-(2**31), 2**31, (40, 9), np.int32)
    result, total, means, parity = on_tiles(body, a, b, bits)
    close(result, 2 * a + b)
    close(total, 2 * (2 * a + b).sum(1, keepdims=True))
    close(means, a.mean(0, keepdims=True))
    same(parity, np.bitwise_xor.reduce(bits, keepdims=True))


@pytest.mark.parametrize("rows", [33, 100, 128])
def test_a_long_row_is_broadcast_bit_for_bit_by_one_shuffle(rows):
    kernel = nki.jit(lambda row: to_hbm(nl.broadcast_to(nl.load(row), (rows, 600))))
    row = RNG.integers(0, 2**32, (1, 600), np.uint32).view(np.float32)
    same(run(kernel, row).view(np.uint32), np.tile(row.view(np.uint32), (rows, 1)))
    assert str(kernel.compile(row)._program.linked).count("shuffle") == 1


def test_spellings_of_earlier_releases():
    def body(x):
        row = nisa.register_alloc()
        nisa.register_move(row, imm=2)
        column, total, both, lower = sb(4, 1), nl.copy(x), sb(4, 4), sb(4, 4)
        nisa.tensor_copy_dynamic_src(column, x[:, nl.ds(row, 1)])
        nisa.dma_copy(total, nl.shared_constant(np.ones((4, 4)), dtype=nl.float32), dst_rmw_op=nl.add)
        nisa.dma_compute(both, [x, x], [1.0, 1.0], nl.add)
        nisa.affine_select(lower, [[-1, 4]], -1, 1, x, 0.0, nl.greater_equal)
        return column, total, both, lower

    x = normal(4, 4)
    for result, expected in zip(on_tiles(body, x), (x[:, 2:3], x + 1, 2 * x, np.tril(x, -1)), strict=True):
        same(result, expected)


def test_the_chips_own_instructions_are_used_and_have_a_modelled_time():
    @nki.jit(platform_target="trn3")
    def kernel(x, offsets):
        x, index = nl.load(x), nl.load(offsets)
        packed, scales = sb(32, 16, dtype=nl.float8_e4m3fn_x4), sb(32, 16, dtype=nl.uint8)
        nisa.quantize_mx(packed, x, scales)
        sums = into((16, 16), nl.float32, nisa.nc_matmul_mx, packed, packed, scales, scales, buffer=nl.psum)
        exps = into(x.shape, nl.float32, nisa.exponential, x)
        nisa.activate2(exps, nl.tanh, exps, 2.0, 1.0, nl.multiply, nl.subtract)
        nisa.rand2(noise := sb(32, 4), 0.0, 1.0)
        nisa.tensor_copy(exps.indirect(index, 4), noise)
        nisa.topk(best := sb(32, 16, dtype=nl.bfloat16), sb(32, 16, dtype=nl.uint32), x, 64)
        nisa.scalar_store(cell := sb(1, 1, dtype=nl.int32), nisa.scalar_load(nl.ones((1, 1), nl.int32)) * 3)
        return to_hbm(sums), to_hbm(exps), to_hbm(best[:, :1]), to_hbm(cell)

    compiled = kernel.compile(normal(32, 64, dtype=ml_dtypes.bfloat16), np.arange(32, dtype=np.uint16)[:, None])
    statements = str(compiled._program.linked)
    names = "quantize_mx matmul exponential activate2 random_range listed_copy top_k register_alu".split()
    assert [name for name in names if name not in statements] == []
    assert statements.count("\nmatmul") == 1
    assert 0 < compiled.profile().total_ns < 30_000


def test_an_index_in_other_partitions_is_moved_to_those_that_it_indexes():
    def body(x, index):
        return into((32, 5), nl.float32, nisa.tensor_copy, x[32:].indirect(index[:32], 5))

    x, index = normal(64, 20), np.tile(RNG.integers(0, 20, (16, 1), np.uint16), (4, 1))
    same(on_tiles(body, x, index, target="trn3"), x[32:, index[:5, 0]])


def prepared():
    return ncc.all_gather_v_prepare([hbm(8)], [hbm(16)], ncc.ReplicaGroup([[0, 1]]), hbm(3, 2, dtype=nl.uint32))


REFUSALS = {
    "is never closed": lambda: nl.profiler_region_open("load"),
    "no region is open": nl.profiler_region_close,
    "never triggered": lambda: [prepared()][1:],
    "has not been triggered": lambda: (prepared(), prepared()),
    "the last prepare of this collective": lambda: ncc.all_to_all_v_trigger(prepared()),
    "nl.log1p needs trn3": lambda: nl.log1p(sb()),
    "only the Scalar Engine has an accumulator": lambda: nisa.activation(
        sb(), nl.exp, sb(), reduce_res=sb(128, 1), engine=nisa.engine.gpsimd
    ),
    "`kind` is": lambda: nisa.memset(sb(), 0).depends_on(kind="soon"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(nisa.NkiValidationError, match=saying(message)):
        nki.jit(lambda: REFUSALS[message]()).compile()


def own_position(groups):
    result = sb(1, 1, dtype=nl.int32)
    nisa.scalar_store(result, ncc.self_index_in_replica_group(ncc.ReplicaGroup(groups)) * 10)
    y = hbm(nl.num_programs(), 1, dtype=nl.int32)
    nisa.dma_copy(y[nl.program_id()], result)
    return y


@pytest.mark.parametrize("cores", [1, 2])
def test_a_ranks_position_in_its_list(cores):
    inputs = [(([[3, 0, 4], [2, 1]],), {})] * 5
    results = nki.multi_rank_execute(nki.jit(own_position)[cores], world_size=5, per_rank_inputs=inputs)
    same(np.ravel(results), np.repeat([10, 10, 0, 0, 20], cores))


@pytest.mark.parametrize(("groups", "absent"), [([[0, 2]], 1), ([[0, 1]], 2)])
def test_a_rank_that_is_in_no_list_has_no_position(groups, absent):
    with pytest.raises(nki.MultiRankExecutionError) as failure:
        nki.multi_rank_execute(own_position, world_size=3, per_rank_inputs=[((groups,), {})] * 3)
    assert "bounds" in str(failure.value.rank_failures[absent])


def test_a_number_of_dma_engines_changes_no_result():
    x = normal(16, 8)
    same(on_tiles(lambda tile: into(tile.shape, tile.dtype, nisa.dma_copy, tile, dma_engines=4), x), x)
    with pytest.raises(nisa.NkiValidationError, match="must be positive"):
        on_tiles(lambda tile: into(tile.shape, tile.dtype, nisa.dma_copy, tile, dma_engines=0), x)


@pytest.mark.parametrize(
    "call",
    [
        lambda: nisa.instruction("load", iterations=[3]),
        lambda: nisa.memset(sb(), 0).schedule_after(nisa.memset(sb(), 1)),
        lambda: nisa.memset(sb(), 0).schedule_before(nisa.memset(sb(), 1), carry_cone=True),
        lambda: sb().ap([[8, 16], [128, 8], [1, 8]], partition_axes=2),
    ],
)
def test_what_is_not_built_says_so(call):
    with pytest.raises(nisa.NkiValidationError, match="not supported"):
        nki.jit(call).compile()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nisa.dma_copy(sb(), sb(), nl.add), "`priority`"),
        (lambda: nisa.dma_copy(sb(), sb(), nisa.oob_mode.skip), "`priority`"),
        (lambda: nisa.dma_transpose(sb(8, 128), sb(), None, nisa.dge_mode.unknown), "`priority`"),
        (lambda: nisa.nc_matmul(sb(8, 8, buffer=nl.psum), sb(), sb(), False, False, False, (0, 0)), "`accumulate`"),
    ],
)
def test_options_in_an_earlier_releases_places_are_refused(call, words):
    with pytest.raises(nisa.NkiValidationError, match=saying(words)):
        nki.jit(call, platform_target="trn3").compile()

"""Each documented constraint is an error, or a warning, that names the kernel's own line."""

import dataclasses

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki_bench import hbm, normal, ps, saying, sb

BF16, U8, U16, U32, I32, MX = nl.bfloat16, nl.uint8, nl.uint16, nl.uint32, nl.int32, nl.float8_e5m2_x4
GPSIMD, SCALAR, VECTOR = nisa.engine.gpsimd, nisa.engine.scalar, nisa.engine.vector
PAIR = ncc.ReplicaGroup([[0, 1]])


@dataclasses.dataclass
class Settings(nl.NKIObject):
    mask: nl.NkiTensor | None = None


def listed(tile=None, count=8, **place):
    """An `.indirect()` view, whose index may have an address."""
    tile = sb() if tile is None else tile
    return tile.indirect(sb(tile.shape[0], 1, dtype=U16, **place), count)


def at(partition, make=sb, **more):
    return make(32, 8, address=(partition, 64), **more)


def rows(table=None, columns=1):
    return (hbm() if table is None else table).vector_select(0, sb(128, columns, dtype=U32))


def variable(function, metadata, ranks=2, **flags):
    function([hbm()], [hbm()], ncc.ReplicaGroup([range(ranks)]), metadata, **flags)


TRN2 = {
    "partition dimension of shape": lambda: nl.ndarray((129, 1), nl.float32),
    "nl.square as `op0` needs trn3": lambda: nisa.tensor_scalar(sb(), sb(), nl.square, None),
    "nl.relu as `op0` needs trn3": lambda: nisa.tensor_scalar_reduce(sb(), sb(), nl.relu, None, nl.add, sb(128, 1)),
    "operand must be float32": lambda: nisa.tensor_scalar(x := sb(dtype=U32), x, nl.add, x[:, :1]),
    r"`dst` is \(8, 128\), but the transpose": lambda: nisa.dma_transpose(sb(8, 128), hbm(128, 1, 8)),
    "hwdge cannot convert": lambda: nisa.dma_copy(sb(dtype=BF16), hbm(), dge_mode=nisa.dge_mode.hwdge),
    "only for a tensor with `vector": lambda: nisa.dma_compute(sb(), [hbm()], nl.add, oob_mode=nisa.oob_mode.skip),
    "is the float 2.5": lambda: nisa.memset(sb(dtype=I32), 2.5),
    "is the string 'sbuf'": lambda: nl.ndarray((1, 8), nl.float32, "sbuf"),
    "returns this tensor": lambda: nl.ndarray((1, 8), nl.float32, nl.hbm),
    "cannot take in place": lambda: sb(dtype=I32).__imul__(0.5),
    "positive sizes": lambda: nl.ndarray((4, 0), nl.float32),
    "SBUF overflow": lambda: nl.ndarray((1, 57344), nl.float32),
    "PSUM overflow": lambda: nl.ndarray((1, 8), nl.float32, nl.psum, address=(0, 16380)),
    "not aligned": lambda: nl.ndarray((1, 8), nl.float32, address=(0, 2)),
    "use float32": lambda: nl.ndarray((1, 8), np.float64),
    "out of range": lambda: sb()[:, 8],
    "selects nothing": lambda: nl.copy(sb()[:, 8:]),
    "cannot be an operand": lambda: nisa.dma_copy(hbm()[nl.ds(128, 0)], sb()[:0]),
    "must stay as it is": lambda: sb().reshape((64, 16)),
    "without a copy": lambda: sb(128, 4, 4)[:, :, :2].reshape((128, 8)),
    "runs over partitions": lambda: sb().permute((1, 0)),
    "first stride is 7": lambda: sb().ap([[7, 128], [1, 4]]),
    "reaches elements 5 to 8": lambda: nl.copy(sb().ap([[8, 128], [1, 4]], offset=5)),
    "only one": lambda: hbm(4, 4, 4).select(0, sb(1, 1)).select(0, sb(1, 1)),
    "partition step of 2": lambda: nisa.memset(sb()[::2], 0),
    "multiple of 64": lambda: nisa.memset(sb()[32:96], 0),
    "is in HBM": lambda: nisa.tensor_copy(sb(), hbm()),
    "same partitions and elements": lambda: nisa.tensor_copy(sb(), sb(128, 4)),
    "DMA cannot reach": lambda: nisa.dma_copy(hbm(), ps()),
    "same number of elements": lambda: nisa.dma_copy(hbm(), sb(128, 4)),
    "only with dge_mode.hwdge": lambda: nisa.dma_copy(hbm(), sb(), engine=nisa.engine.sync),
    "`priority` needs trn3": lambda: nisa.dma_copy(hbm(), sb(), priority=1),
    "the transpose of": lambda: nisa.dma_transpose(sb(), hbm()),
    "1.0 for each": lambda: nisa.dma_compute(sb(), [hbm(), hbm()], nl.add, [1.0, 2.0]),
    "both be in PSUM": lambda: nisa.tensor_tensor(sb(), ps(), ps(), nl.add),
    "cannot reach PSUM": lambda: nisa.tensor_tensor(ps(), sb(), sb(), nl.power),
    "take integer types": lambda: nisa.tensor_tensor(sb(), sb(), sb(), nl.bitwise_and),
    "is nl.exp, but must be": lambda: nisa.tensor_tensor(sb(), sb(), sb(), nl.exp),
    "abs_max needs trn3": lambda: nisa.tensor_tensor(sb(), sb(), sb(), nl.abs_max),
    "must be float32": lambda: nisa.tensor_scalar(sb(), sb(), nl.add, sb(128, 1, dtype=nl.bfloat16)),
    r"have shape \(128, 1\)": lambda: nisa.activation(sb(), nl.exp, sb(), bias=sb(1, 1)),
    "both be bitwise": lambda: nisa.tensor_scalar(sb(), sb(), nl.add, 1, op1=nl.left_shift, operand1=1),
    "cannot be reduced": lambda: nisa.tensor_reduce(sb(), nl.add, sb(), 0),
    "the last dimensions": lambda: nisa.tensor_reduce(sb(), nl.add, sb(128, 2, 8), 1),
    "must be in PSUM": lambda: nisa.nc_matmul(sb(8, 8), sb(), sb()),
    "reads only from there": lambda: nisa.nc_matmul(ps(8, 8), ps(), sb()),
    "at most 128 and 512": lambda: nisa.nc_matmul(ps(8, 513), sb(), sb(128, 513)),
    "same number of partitions": lambda: nisa.nc_matmul(ps(8, 8), sb(64, 8), sb()),
    "cannot multiply": lambda: nisa.nc_matmul(ps(8, 8), sb(dtype=nl.bfloat16), sb()),
    "between PSUM banks": lambda: nisa.nc_matmul(ps(8, 1024)[:, 508:516], sb(), sb()),
    "nothing has written": lambda: nisa.nc_matmul(ps(8, 8), sb(), sb(), accumulate=True),
    "another instruction wrote": lambda: nisa.nc_matmul(nl.ones((8, 8), "float32", nl.psum), sb(), sb(), 0, 0, 0, True),
    "does not fit in `tile_size`": lambda: nisa.nc_matmul(
        ps(8, 8), sb(), sb(), tile_position=(0, 0), tile_size=(64, 64)
    ),
    "at most 32 by 32": lambda: nisa.nc_transpose(sb(8, 128), sb(), nisa.engine.vector),
    "more than 512": lambda: nisa.bn_stats(sb(128, 6), sb(128, 513)),
    "8 to 16384": lambda: nisa.max8(sb(), sb(128, 7)),
    "`pattern` has 7": lambda: nisa.iota(sb(), [[1, 7]]),
    "32 entries": lambda: nisa.nc_stream_shuffle(sb(), sb(), [0]),
    "only with 0": lambda: nisa.memset(sb(dtype=nl.float8_e5m2_x4), 1),
    "quantize_mx: it needs trn3": lambda: nisa.quantize_mx(sb(), sb(), sb()),
    "needs two cores": lambda: nisa.sendrecv(sb(), sb(), 1, 1, 0),
    "a constant cannot": lambda: nl.store(nl.shared_constant(normal(128, 8)), sb()),
    "positive integer": lambda: nl.fori_loop(0, 4, print, step=0),
    "not aligned for PSUM": lambda: nl.ndarray((1, 8), BF16, nl.psum, address=(0, 2)),
    "counts of .* must be positive": lambda: nisa.iota(sb(), [[1, -2], [1, -4]]),
    "at most four .step": lambda: nisa.iota(sb(), [[1, 8]] + [[0, 1]] * 4),
    "slice: a size must be an integer": lambda: sb().slice(1, 0, 2.0),
    "indirect: it needs trn3": lambda: sb().indirect(sb(dtype=U16)),
    "at most four dimensions can": lambda: nl.sum(sb(1, 2, 2, 2, 2, 2), range(1, 6)),
    "`src` cannot be tfloat32": lambda: nisa.tensor_scalar_cumulative(sb(), sb(dtype=nl.tfloat32), nl.add, nl.add, 0),
    "`dst` cannot be int32": lambda: nisa.tensor_scalar_cumulative(sb(dtype=I32), sb(), nl.add, nl.add, 0),
    "`imm0` is bfloat16": lambda: nisa.tensor_scalar_cumulative(sb(), sb(), nl.add, nl.add, sb(128, 1, dtype=BF16)),
    "`dst` cannot be bool": lambda: nisa.rng(sb(dtype=nl.bool_)),
    "an integer type": lambda: nisa.rng(sb()),
    "`prob` is int32": lambda: nisa.dropout(sb(), sb(), sb(128, 1, dtype=I32)),
    "`on_false` is in HBM": lambda: nisa.select_reduce(sb(), sb(dtype=U8), sb(), hbm(128, 1, dtype=BF16)),
    r"within 2\*\*24": lambda: nisa.range_select(sb(), sb(), nl.less, nl.less, *[sb(128, 1)] * 2, range_start=2**24),
    "use nisa.register_load": lambda: nisa.register_move(nisa.register_alloc(), sb(1, 1, dtype=I32)),
    "cannot be written; copy it": lambda: [nisa.register_move(i, 0) for i in nl.dynamic_range(2)],
    "device_print: `tensor` is in PSUM": lambda: nl.device_print("x", ps()),
    "`oob_mode` is 7": lambda: nisa.dma_compute(sb(), [hbm()], nl.add, oob_mode=7),
    r"must be uint32\[3, 2\]": lambda: variable(ncc.all_to_all_v, hbm(3, 2, dtype=I32)),
    r"or \[1, 3, 2\] in SBUF": lambda: variable(ncc.all_to_all_v, sb(1, 6, dtype=U32)),
    "`metadata_tensor` must be contiguous": lambda: variable(ncc.all_to_all_v, hbm(3, 4, dtype=U32)[:, :2]),
    "`channel_id` must be": lambda: ncc.collective_permute_implicit_current_processing_rank_id(0, PAIR, 4),
    "a run-time index must be in SBUF": lambda: hbm().select(0, hbm(1, 1, dtype=I32)),
    "cannot change its type": lambda: rows().view(I32),
    "must be contiguous$": lambda: sb()[:, ::2].view(I32),
    "one index in each partition": lambda: nisa.dma_copy(sb(), rows(columns=2)),
    "addresses must be known": lambda: nisa.dma_compute(sb(1, 8), [hbm().select(0, nisa.register_alloc(0))], nl.add),
    "adds between HBM and SBUF": lambda: nisa.dma_compute(to := hbm(), [to, rows()], nl.add),
    "of which one is `dst`": lambda: nisa.dma_compute(rows(x := hbm()), [rows(x), sb()], nl.add),
    "nl.power runs only on the GpSimd": lambda: nisa.tensor_tensor(sb(), sb(), sb(), nl.power, VECTOR),
    "nl.rsqrt and nl.power run only": lambda: nisa.tensor_scalar(sb(), sb(), nl.rsqrt, 0, engine=SCALAR),
    "GpSimd Engine can be chosen only": lambda: nisa.tensor_scalar(sb(), sb(), nl.add, 1.0, engine=GPSIMD),
    "`operand0` is bfloat16": lambda: nisa.tensor_scalar(sb(), sb(), nl.add, sb(128, 1, dtype=BF16), engine=SCALAR),
    "`reverse0` is not": lambda: nisa.tensor_scalar_reduce(sb(), sb(), nl.subtract, 1.0, nl.add, reverse0=True),
    "max8: `src` .* at most 5 dimensions": lambda: nisa.max8(sb(), sb(128, 2, 2, 2, 2, 2)),
    "max8: `dst` .* at most 3 dimensions": lambda: nisa.max8(sb(128, 2, 2, 2), sb()),
    "`vals` .* at most 3 dimensions": lambda: nisa.nc_find_index8(sb(dtype=U32), sb(), sb(128, 2, 2, 2)),
    "topk: `src` .* at most 4": lambda: nisa.topk(sb(dtype=BF16), sb(dtype=U32), sb(128, 2, 2, 2, 2, dtype=BF16), 64),
    "`src_seeds` .* at most 2": lambda: nisa.rand_set_state(sb(128, 2, 3, dtype=U32)),
    "not numbers": lambda: nisa.range_select(sb(), sb(), nl.less, nl.less, 1.0, 2.0),
    "register_load: `src` is in PSUM": lambda: nisa.register_load(nisa.register_alloc(), ps(1, 1)),
    "must be integers, scalars or registers": lambda: nl.fori_loop(0, sb(1, 1, dtype=I32), print),
    "`x` is in PSUM": lambda: nl.matmul(ps(8, 128), sb()),
    "a constant cannot be bool": lambda: nl.shared_constant(np.ones((1, 1), bool)),
    "`srcs` .* at most 2 dimensions": lambda: ncc.all_reduce([sb(1, 2, 2)], [sb(1, 2, 2)], PAIR, nl.add),
    "`collective_dim` must be 0": lambda: ncc.reduce_scatter([sb()], [sb(128, 4)], PAIR, 1, nl.add),
}
TRN1 = {
    "a bias that is a number": lambda: nisa.activation(sb(), nl.exp, sb(), bias=1.0),
    "a copy on the Scalar Engine": lambda: nisa.tensor_copy(sb(), sb(), nisa.engine.scalar),
    "hwdge needs trn2": lambda: nisa.dma_copy(hbm(), sb(), dge_mode=nisa.dge_mode.hwdge),
}
TRN3 = {
    "`y` has 513": lambda: nl.matmul(sb(), sb(128, 513), True),
    "`dst` cannot be uint32": lambda: nisa.exponential(sb(dtype=U32), sb()),
    "exponential: `src` cannot be tfloat32": lambda: nisa.exponential(sb(), sb(dtype=nl.tfloat32)),
    "`reduce_res` is int32": lambda: nisa.exponential(sb(), sb(), reduce_res=sb(128, 1, dtype=I32)),
    "`reduce_res` has shape": lambda: nisa.exponential(sb(), sb(), reduce_res=sb()),
    "`max_value` must be a number": lambda: nisa.exponential(sb(), sb(), None),
    "at most 4 dimensions": lambda: nisa.exponential(sb(), sb(128, 1, 2, 2, 2)),
    "`dst` cannot be float8_e4m3fn": lambda: nisa.rand2(sb(dtype=nl.float8_e4m3fn), 0.0, 1.0),
    "`imm1` has shape": lambda: nisa.activate2(sb(), nl.exp, sb(), 1.0, sb(), nl.multiply, nl.add),
    "`num_elem` must be positive": lambda: listed(count=0),
    "index have two dimensions": lambda: sb().indirect(sb(128, 1, 1, dtype=U16)),
    "`index` starts at partition 16": lambda: nl.copy(sb(16, 8).indirect(sb(32, 1, dtype=U16)[16:], 8)),
    "`data2` cannot be an": lambda: nisa.tensor_tensor(sb(), sb(), listed(), nl.add),
    "`src` cannot be an": lambda: nisa.tensor_copy_predicated(sb(), listed(), sb(dtype=U8)),
    "`bias` cannot be an": lambda: nisa.activation(sb(), nl.exp, sb(), listed(count=1)),
    "`operand0` cannot be an": lambda: nisa.tensor_scalar(sb(), sb(), nl.add, listed(count=1)),
    "`reduce_res` cannot be an": lambda: nisa.activation_reduce(sb(), nl.exp, sb(), nl.add, listed(count=1)),
    "`relu_param` cannot be an": lambda: nisa.activate2(sb(), nl.prelu, sb(), 0, 0, None, None, listed(count=1)),
    "`moving` cannot be an": lambda: nisa.nc_matmul(ps(8, 8), sb(), listed(), is_transpose=True),
    r"`stationary.indirect..` is float32": lambda: nisa.nc_matmul(ps(8, 8), listed(), sb()),
    r"must be \(0, 0\)": lambda: nisa.nc_matmul(ps(8, 8), listed(at(0)), at(0), 0, 0, 0, None, (32, 0), (32, 128)),
    "by the same index": lambda: nisa.nc_matmul_mx(
        ps(8, 8), listed(x := sb(dtype=MX)), x, listed(y := sb(dtype=U8)), y
    ),
    "only on the Vector or the Scalar": lambda: nisa.tensor_copy(sb(), listed(), GPSIMD),
    "exact arithmetic on 32-bit integers cannot": lambda: nisa.tensor_scalar(
        listed(x := sb(dtype=I32)), x, nl.multiply, 2
    ),
    "activation: the Scalar Engine cannot scatter": lambda: nisa.activation(listed(ps()), nl.exp, sb()),
    "activate2: the Scalar Engine cannot": lambda: nisa.activate2(listed(ps()), nl.exp, sb(), 0, 0, None, None),
    "tensor_copy: the Scalar Engine cannot": lambda: nisa.tensor_copy(listed(ps()), sb(), SCALAR),
    "tensor_scalar: the Scalar Engine": lambda: nisa.tensor_scalar(listed(ps()), sb(), nl.add, 1.0, engine=SCALAR),
    "`dst` and `src` must start": lambda: nisa.tensor_copy(listed(at(0), address=(32, 0)), at(0)),
    "`dst` and that of `src`": lambda: nisa.tensor_copy(
        listed(at(0), address=(32, 0)), listed(at(0, ps), address=(0, 0))
    ),
    "`dst` and `stationary`": lambda: nisa.nc_matmul(
        listed(ps(32, 8), 32, address=(32, 0)), *[sb(32, 32, address=(0, 64))] * 2
    ),
}
# Each is given a view that starts on another partition than its index.
APART = {
    "tensor_copy: `src`": lambda x: nisa.tensor_copy(at(0), x),
    "tensor_copy_predicated: `predicate`": lambda x: nisa.tensor_copy_predicated(at(0), 1.0, x),
    "tensor_tensor: `data1`": lambda x: nisa.tensor_tensor(at(0), x, at(0), nl.add),
    "tensor_scalar: `data`": lambda x: nisa.tensor_scalar(at(0), x, nl.add, 1.0),
    "tensor_reduce: `data`": lambda x: nisa.tensor_reduce(sb(32, 1), nl.add, x, 1),
    "tensor_scalar_reduce: `data`": lambda x: nisa.tensor_scalar_reduce(at(0), x, nl.add, 1.0, nl.add),
    "tensor_scalar_cumulative: `src`": lambda x: nisa.tensor_scalar_cumulative(at(0), x, nl.add, nl.add, 1.0),
    "activation: `data`": lambda x: nisa.activation(at(0), nl.exp, x),
    "activate2: `data`": lambda x: nisa.activate2(at(0), nl.exp, x, 0, 0, None, None),
    "exponential: `src`": lambda x: nisa.exponential(at(0), x),
    "nc_matmul: `moving`": lambda x: nisa.nc_matmul(ps(8, 8), at(0), x),
}
TWO_CORES = {
    "same shape": lambda: nisa.sendrecv(sb(), sb(128, 2, 4), 0, 0, 0),
    "`pipe_id` must be an integer": lambda: nisa.sendrecv(sb(), sb(), 0, 0, None),
}
WARNINGS = {
    "is the float 2.0": lambda: nisa.memset(sb(dtype=I32), 2.0),
    "always true, whatever": lambda: bool(Settings(sb()).mask),
    "is the number 1": lambda: nisa.dma_copy(sb(), hbm(), oob_mode=1),
    "a tensor is always true": lambda: bool(hbm()),
    "must be in nl.shared_hbm": lambda: nisa.core_barrier(sb(), (0, 1)),
    "hwdge here, not none": lambda: nisa.dma_transpose(sb(8, 128), hbm(), dge_mode=nisa.dge_mode.none),
    "takes consecutive partitions": lambda: [sb().ap([[16, 64], [1, 8]]) for _ in range(3)],
    "memset cleared": lambda: nisa.nc_matmul(nl.zeros((8, 8), "float32", nl.psum), sb(), sb(), accumulate=True),
    "starts from an integer": lambda: nisa.register_alloc(sb(1, 1, dtype=I32)),
    "its data must be the same": lambda: nl.shared_constant(np.float32([nl.program_id()])),
    "trn3 for `has_rdispls`": lambda: ncc.all_to_all_v([hbm()], [hbm()], PAIR, hbm(4, 2, dtype=U32), has_rdispls=True),
    "exactly 4 ranks": lambda: ncc.all_gather_v([hbm()], [hbm()], PAIR, hbm(3, 2, dtype=U32)),
}
TABLES = [(TRN1, "trn1", 1), (TRN2, "trn2", 1), (TRN3, "trn3", 1), (TWO_CORES, "trn2", 2)]
ERRORS = {message: (kernel, *launch) for table, *launch in TABLES for message, kernel in table.items()}


def is_in(kernel, line):
    """Whether the line is one of the kernel's own, or of a helper above."""
    codes = (kernel.__code__, listed.__code__, variable.__code__, *kernel.__code__.co_consts)
    return any(line == each for code in codes if hasattr(code, "co_lines") for _, _, each in code.co_lines())


@pytest.mark.parametrize("message", ERRORS)
def test_error(message):
    kernel, target, cores = ERRORS[message]
    with pytest.raises(nisa.NkiValidationError, match=saying(message)) as caught:
        nki.jit(kernel, platform_target=target)[cores]()
    error = caught.value
    assert error.file == __file__ and is_in(kernel, error.line)
    assert str(error).startswith(f"{error.file}:{error.line}: ")


@pytest.mark.parametrize("message", APART)
def test_an_indirect_view_with_an_address_starts_with_its_index(message):
    kernel = nki.jit(lambda: APART[message](listed(at(0, dtype=U8), address=(32, 0))), platform_target="trn3")
    with pytest.raises(nisa.NkiValidationError, match=f"{message} and its index must start on the same") as caught:
        kernel()
    assert caught.value.file == __file__ and is_in(APART[message], caught.value.line)


@pytest.mark.parametrize("message", WARNINGS)
def test_warning(message):
    def kernel():
        WARNINGS[message]()

    with pytest.warns(nki.ConstraintWarning, match=saying(message)) as caught:
        nki.jit(kernel, platform_target="trn2")[2].compile()
    (only,) = caught
    assert only.filename == __file__ and is_in(WARNINGS[message], only.lineno)


@pytest.mark.filterwarnings("error")
def test_groups_that_a_fabric_allows_have_no_warning():
    def kernel(function, ranks):
        variable(function, hbm(3, ranks, dtype=U32), ranks)

    launch = nki.jit(kernel, platform_target="trn3")[2]
    launch.compile(ncc.all_gather_v, 4)
    launch.compile(ncc.all_to_all_v, 8)
    with pytest.raises(nki.ConstraintWarning, match="two or more chips"):
        launch.compile(ncc.all_to_all_v, 4)

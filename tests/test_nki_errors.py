"""Each documented constraint is an error that names the kernel's own line."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki_bench import normal, same, to_hbm


def sb(*shape, dtype=nl.float32, **more):
    return nl.ndarray(shape or (128, 8), dtype, **more)


def ps(*shape, dtype=nl.float32):
    return sb(*shape, dtype=dtype, buffer=nl.psum)


def hbm(*shape):
    return sb(*shape, buffer=nl.shared_hbm)


TRN2 = {
    "partition dimension of shape": lambda: nl.ndarray((129, 1), nl.float32),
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
    "cannot be reduced": lambda: nisa.tensor_reduce(sb(1, 8), nl.add, sb(), 0),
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
}
TRN1 = {
    "a bias that is a number": lambda: nisa.activation(sb(), nl.exp, sb(), bias=1.0),
    "a copy on the scalar engine": lambda: nisa.tensor_copy(sb(), sb(), nisa.engine.scalar),
    "hwdge needs trn2": lambda: nisa.dma_copy(hbm(), sb(), dge_mode=nisa.dge_mode.hwdge),
}


@pytest.mark.parametrize("message", [*TRN2, *TRN1])
def test_constraint(message):
    kernel = TRN2.get(message) or TRN1[message]
    with pytest.raises(nisa.NkiValidationError, match=message) as caught:
        nki.jit(kernel, platform_target="trn2" if message in TRN2 else "trn1")()
    assert caught.value.file == __file__ and 0 <= caught.value.line - kernel.__code__.co_firstlineno <= 1
    assert str(caught.value).startswith(f"{__file__}:{caught.value.line}: ")


def test_a_psum_overflow_lists_the_live_tiles():
    @nki.jit
    def kernel():
        nl.zeros((128, 4096), nl.float32, nl.psum, "dead")
        sums = [nl.zeros((128, 512), nl.float32, nl.psum) for _ in range(7)]
        wide = nl.zeros((4, 513), nl.float32, nl.psum, "wide")
        return [to_hbm(tile) for tile in (*sums, wide)]

    with pytest.raises(nisa.NkiValidationError) as caught:
        kernel()
    line, lines = kernel.func.__code__.co_firstlineno, str(caught.value).splitlines()
    assert lines[0].startswith(f"{__file__}:{line + 4}: PSUM overflow: 8 live tiles take 18432 bytes")
    assert lines[2:] == [
        f"     1 x   4096 bytes  float32[4, 513] 'wide'  made at {__file__}:{line + 4}",
        f"     7 x   2048 bytes  float32[128, 512]  made at {__file__}:{line + 3}",
    ]


def test_an_sbuf_overflow_spills_with_a_warning_or_is_an_error():
    @nki.jit
    def kernel(x, together):
        tiles = [nl.load(x[n]) for n in range(3)]
        return to_hbm(tiles[0] + tiles[1]) if together else [to_hbm(tile) for tile in tiles]

    x = normal(3, 1, 25000)
    with pytest.warns(nki.SpillWarning, match=r"3 x 100000 bytes  float32\[1, 25000\]  made at .*test_nki_errors"):
        same(np.stack(kernel(x, False)), x)
    with pytest.raises(nisa.NkiValidationError, match=r"(?s)SBUF overflow: 3 live tiles.*3 x 100000 bytes"):
        kernel(x, True)


def test_mistakes_in_the_kernel_as_a_whole():
    def leaves_a_loop():
        for _ in nl.dynamic_range(2):
            break

    def branches():
        if nisa.register_alloc(1):
            sb()

    def waits_alone():
        if nl.program_id():
            nisa.core_barrier(hbm(), (0, 1))

    for kernel, message in [(leaves_a_loop, "`break`"), (waits_alone, "for ever"), (sb, "a tile on the chip")]:
        with pytest.raises(nisa.NkiValidationError, match=message):
            nki.jit(kernel)[2]()
    with pytest.raises(TypeError, match="not known while the kernel is traced"):
        nki.jit(branches)()
    with pytest.raises(nisa.NkiValidationError, match="only inside a kernel"):
        sb()

"""Mistakes in a kernel as a whole."""

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki_bench import close, hbm, normal, ps, run, same, sb, to_hbm


def test_a_psum_overflow_lists_the_live_tiles():
    @nki.jit
    def kernel():
        nl.zeros((128, 4096), nl.float32, nl.psum, "dead")
        sums = [nl.zeros((128, 512), nl.float32, nl.psum) for _ in range(7)]
        wide = nl.zeros((4, 513), nl.float32, nl.psum, "wide")
        return [to_hbm(tile) for tile in (*sums, wide)]

    with pytest.warns(nki.SpillWarning) as caught:
        assert not any(result.any() for result in kernel())
    line, lines = kernel.func.__code__.co_firstlineno, str(caught[0].message).splitlines()
    assert (caught[0].filename, caught[0].lineno) == (__file__, line + 4)
    assert lines[0].startswith("PSUM overflow, so tiles are spilled to SBUF: 8 live tiles take 18432 bytes")
    assert lines[1:] == [
        f"     1 x   4096 bytes  float32[4, 513] 'wide'  made at {__file__}:{line + 4}",
        f"     7 x   2048 bytes  float32[128, 512]  made at {__file__}:{line + 3}",
    ]


@pytest.mark.parametrize("rounds", [0, 2])
@pytest.mark.parametrize("interleaved", [False, True], ids=["finished", "live"])
def test_products_are_spilled_from_psum_with_a_warning(rounds, interleaved):
    @nki.jit(platform_target="trn2")
    def kernel(a, b, interleaved):
        a, b, total = nl.load(a), nl.load(b), nl.zeros((5, 12, 7), nl.float32)
        for _ in nl.dynamic_range(rounds) if rounds else [0]:
            sums = [ps(33, 9) for _ in range(12)]
            for n in [*range(12)] * 2 if interleaved else sorted([*range(12)] * 2):
                nisa.nc_matmul(sums[n][:5, 1:8], a[:, n], b)
            for n in range(12):
                nisa.tensor_tensor(total[:, n], total[:, n], sums[n][:5, 1:8], nl.add)
        return to_hbm(total)

    a, b = normal(3, 12, 5), normal(3, 7)
    with pytest.warns(nki.SpillWarning, match=r"(?s)PSUM overflow.* x   2048 bytes  float32\[33, 9\]"):
        close(run(kernel, a, b, interleaved), 2 * max(rounds, 1) * np.einsum("knm,kc->mnc", a, b), 1e-4)


def test_an_sbuf_overflow_spills_with_a_warning_or_is_an_error():
    @nki.jit
    def kernel(x, together):
        tiles = [nl.load(x[n]) for n in range(3)]
        return to_hbm(tiles[0] + tiles[1]) if together else [to_hbm(tile) for tile in tiles]

    x = normal(3, 1, 25000)
    with pytest.warns(nki.SpillWarning, match=r"3 x 100000 bytes  float32\[1, 25000\]  made at .*test_nki_errors"):
        same(np.stack(kernel(x, False)), x)
    with pytest.raises(nisa.NkiValidationError, match=r"(?s)SBUF overflow: 3 live tiles.*2 x 100000 bytes"):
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


def test_cores_whose_exchanges_differ():
    @nki.jit
    def kernel():
        core = nl.program_id()
        nki.lnc.sendrecv(sb(1, 8 >> core), sb(1, 8 >> core), 1 - core, 1 - core)

    with pytest.raises(nisa.NkiValidationError, match=r"core 0 is at a sendrecv with 8 elements") as caught:
        kernel[2]()
    assert caught.value.line == kernel.func.__code__.co_firstlineno + 3


def test_dependencies_may_enter_a_loop_but_not_leave_it():
    @nki.jit
    def kernel(leaves):
        before = nisa.memset(sb(), 0)
        for _ in nl.dynamic_range(2):
            inside = nisa.memset(sb(), 0).depends_on(before, nisa.memset(sb(), 1))
        nisa.memset(sb(), 0).depends_on(inside if leaves else before)

    kernel(False)
    with pytest.raises(nisa.NkiValidationError, match="depends_on: a producer must be in the same loop"):
        kernel(True)

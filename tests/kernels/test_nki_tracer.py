"""The tracer itself: loops that it finds in bytecode, faults that it must take for the user's, and what it offers."""

import copy
import inspect
import warnings

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from nki_bench import hbm, normal, same, sb, to_hbm
from opentrn.nki._embedded import Embedded
from sample_kernels import ONES

ROUND = "left -= 1; rounds += 1.0"
LOOPS = {
    "plain": (f"while left:\n  {ROUND}", 3),
    "on one line": (f"while left: {ROUND}", 3),
    "over lines": (f"while (\n  left\n):\n  {ROUND}", 3),
    "an expression": (f"while left - 1:\n  {ROUND}", 2),
    "in a for": (f"for _ in range(2):\n  nisa.register_move(left, 3)\n  while left:\n    {ROUND}", 6),
    "a long body": (f"while left:\n  {ROUND}" + "\n  unused = left" * 200, 3),
}
NO_LOOPS = {
    "if": "if left:\n  rounds += 1.0",
    "if in a for": "for _ in range(2):\n  if left: rounds += 1.0",
    "if in a while": "n = 0\nwhile n < 2:\n  if left:\n    rounds += 1.0\n  n += 1",
    "if around a while": "n = 0\nif left:\n  while True:\n    n += 1\n    if n > 2: break",
    "while not": f"while not left:\n  {ROUND}",
    "while or": f"while left or False:\n  {ROUND}",
    "a value": "rounds = rounds if left else None",
}


def from_text(statements):
    """A kernel that has no file, as at a prompt."""
    lines = ["left = nisa.register_alloc(3)", "rounds = nl.zeros((1, 1), nl.float32)"]
    lines += [*statements.splitlines(), "return to_hbm(rounds)"]
    names = {"nisa": nisa, "nl": nl, "to_hbm": to_hbm}
    exec("\n  ".join(["def kernel():", *lines]), names)
    return nki.jit(names["kernel"])


@pytest.mark.parametrize(("statements", "rounds"), LOOPS.values(), ids=LOOPS)
def test_a_while_on_a_register_is_found_without_its_source(statements, rounds):
    assert from_text(statements)().item() == rounds


@pytest.mark.parametrize("statements", NO_LOOPS.values(), ids=NO_LOOPS)
def test_no_other_test_of_a_register_is_taken_for_a_loop(statements):
    with pytest.raises(TypeError, match="not known while the kernel is traced"):
        from_text(statements)()


def random_call(random):
    """An instruction on operands that mostly fit, in awkward places, types and patterns."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    rows, columns = pick(1, 5, 32, 33, 64, 128), pick(1, 8, 32, 64)
    usual = pick(nl.float32, nl.bfloat16, nl.int32, nl.uint8, nl.float8_e5m2)

    def tile(count=columns, height=rows, buffer=None):
        dtype = pick(*[usual] * 6, nl.float32, nl.uint32, nl.tfloat32, nl.uint16, nl.float8_e4m3fn_x4)
        first = pick(0, 0, 0, 32, 64) * (height <= 64)
        whole = nl.ndarray((first + height, 3, 2 * count), dtype, buffer or pick(nl.sbuf, nl.sbuf, nl.psum))[first:]
        return pick(
            lambda: whole[:, 0, :count],
            lambda: whole[:, 1, :count],
            lambda: whole[:, 2, ::-2],
            lambda: whole[:, nisa.register_alloc(1), :count],
            lambda: whole[:, 0, :1].broadcast(1, count),
            lambda: whole.ap([[6 * count, height], [pick(1, 7, -1), count]], pick(0, 3)),
            lambda: whole[:, :2].reshape((height, 2, 2, 2, 2, 2, -1))[..., 0, :].permute((0, 5, 4, 3, 2, 1))[:, ::2],
        )()

    def scalar():
        return pick(2, 0.5, tile(1))

    def op():
        return pick(nl.add, nl.multiply, nl.maximum, nl.less, nl.bitwise_xor, nl.power)

    def engine():
        return pick(*[nisa.engine.unknown] * 3, nisa.engine.vector, nisa.engine.gpsimd, nisa.engine.scalar)

    def far():
        table = hbm(130, rows, columns, dtype=usual)
        return pick(table[3], table[nisa.register_alloc(1)], table[:, 0].vector_select(0, tile(1, buffer=nl.sbuf)))

    pick(
        lambda: nisa.tensor_copy(tile(), tile(), engine()),
        lambda: nisa.tensor_tensor(tile(), tile(), tile(), op(), engine()),
        lambda: nisa.tensor_scalar(tile(), tile(), op(), scalar(), engine=engine()),
        lambda: nisa.tensor_scalar(tile(), tile(), op(), scalar(), True, op(), scalar()),
        lambda: nisa.scalar_tensor_tensor(tile(), tile(), op(), scalar(), op(), tile()),
        lambda: nisa.activation_reduce(tile(), nl.exp, tile(), nl.add, tile(1), scalar(), scalar()),
        lambda: nisa.tensor_reduce(tile(1), op(), tile(), 1),
        lambda: nisa.tensor_copy_predicated(tile(), tile(), tile(), pick(False, True)),
        lambda: nisa.select_reduce(tile(), tile(), tile(), scalar()),
        lambda: nisa.nc_matmul(tile(height=32, buffer=nl.psum), tile(32), tile(), is_transpose=pick(False, True)),
        lambda: nisa.nc_transpose(tile(rows, columns), tile()),
        lambda: nisa.nc_stream_shuffle(tile(), tile(), [1] * 32),
        lambda: nisa.nc_n_gather(tile(), tile(), tile()),
        lambda: nisa.dropout(tile(), tile(), scalar()),
        lambda: nisa.dma_copy(*pick((tile(), far()), (far(), tile()), (tile()[::-1], tile()))),
        lambda: nisa.dma_transpose(tile(rows, columns), pick(far(), tile())),
        lambda: op()(pick(tile(), tile(1), tile(height=1), 2), tile()),
        lambda: nl.where(tile(), scalar(), tile()),
        lambda: nl.sum(tile(), 1),
    )()


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_what_the_tracer_accepts_the_back_end_does_too(target, monkeypatch):
    monkeypatch.setenv("OPENTRN_CACHE", "off")
    accepted = 0
    for seed in range(400):
        kernel = nki.jit(lambda seed=seed: random_call(np.random.default_rng(seed)), platform_target=target)
        try:
            with warnings.catch_warnings(action="ignore"):
                kernel.compile()
            accepted += 1
        except nisa.NkiValidationError as error:
            assert error.file == __file__ or "nki_bench" in error.file
    assert accepted > 50


def test_a_call_in_a_graph_is_kept_until_what_it_reads_changes():
    scale = [2.0]
    call = Embedded(nki.jit(lambda x: to_hbm(nl.load(x) * scale[0])), (ONES,), {}, "trn2")
    assert call.retraced() is call
    scale[0] = 3.0
    assert call.retraced().text() != call.text()


def test_native_methods_show_their_signatures_and_documents():
    assert str(inspect.signature(nl.NkiTensor.slice)) == "(self, /, dim, start, end, step=1)"
    assert inspect.signature(nl.NkiTensor.ap).parameters["indirect_dim"].default == 0
    assert inspect.getdoc(nl.NkiTensor.reshape).startswith("The same elements")


def test_a_tensor_is_an_ordinary_object():
    @nki.jit
    def kernel(x):
        tile = nl.load(x)
        tile.note = "kept"
        assert (tile.note, x.name, x[1:].name, {tile: 1}[tile]) == ("kept", "x", "x", 1)
        return to_hbm(copy.deepcopy([tile])[0])

    same(kernel(x := normal(3, 4)), x)
    assert nl.NkiTensor((4, 6), nl.float32, None)[:, 2:].offset == 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: nl.ndarray((2**40, 2**40), nl.float32, nl.hbm),
        lambda: nl.ndarray((1, 2**70), nl.float32),
        lambda: nl.load(hbm().ap([[2**43, 128], [2**43, 2**10]])),
        lambda: nisa.dma_copy(hbm(2, 8), sb().ap([[8 << 40, 2], [1, 8]])),
        lambda: nisa.memset(sb().ap([[8, 1], [1, 8]], 8 << 32), 0),
        lambda: nisa.dma_copy(*[hbm(1, 1).broadcast(0, 2**40).broadcast(1, 2**40)] * 2),
        lambda: nl.exp(sb(1, 65537, dtype=nl.uint8)),
    ],
)
def test_huge_numbers_are_the_kernels_mistake(mistake):
    with pytest.raises(nisa.NkiValidationError):
        nki.jit(mistake).compile()

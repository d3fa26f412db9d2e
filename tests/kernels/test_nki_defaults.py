"""With default settings, a broken kernel does not pass and a sound one does not fail."""

import warnings

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from nki_bench import hbm, normal, ps, same, sb, to_hbm
from sample_kernels import ONES, STEERED, fill, half, on_tile

pytestmark = pytest.mark.filterwarnings("error")


def fill_the_chip():
    """Writes every byte of SBUF and PSUM, so that each later tile takes over an old one's."""
    for _ in range(40):
        nl.ones((128, 4096), nl.float32)
        nl.ones((128, 512), nl.float32, nl.psum)
        nl.ones((128, 4), nl.float32, nl.private_hbm)


def partly_written(tile):
    nisa.memset(tile[:64], 0)
    nisa.memset(tile[64:, 1:], 0)
    return tile


UNWRITTEN = {
    "sbuf": lambda: sb(128, 4),
    "psum": lambda: ps(128, 4),
    "hbm": lambda: nl.load(sb(128, 4, buffer=nl.private_hbm)),
    "a corner": lambda: partly_written(sb(128, 4)),
}


@pytest.mark.parametrize("make", UNWRITTEN.values(), ids=UNWRITTEN)
@pytest.mark.parametrize("before", [tuple, fill_the_chip], ids=["fresh", "reused"])
def test_an_uncleared_accumulator_raises_and_unchecked_is_nan(before, make, monkeypatch):
    kernel = on_tile(lambda x: (before(), nl.add(make(), x))[1])
    for _ in range(2):
        with pytest.raises(opentrn.ProgramError, match=r"uninitialized data reaches[^|]*test_nki_defaults.py"):
            kernel(ONES)
    assert np.isnan(kernel.compile(ONES).run(check=False)[-1, 0])
    monkeypatch.setenv("OPENTRN_CHECK", "0")
    assert np.isnan(kernel(ONES)[-1, 0])


@pytest.mark.parametrize("seed", range(30))
def test_a_reused_tile_is_uninitialized_exactly_where_nothing_wrote_it(seed):
    random = np.random.default_rng(seed)

    def part():
        first, column = 32 * int(random.integers(2)), int(random.integers(3))
        return np.s_[first : 32 * int(random.integers(first // 32 + 1, 3)), column :: int(random.integers(1, 3))]

    writes, read = [part() for _ in range(4)], part()

    @nki.jit
    def kernel():
        fill_the_chip()
        tile = sb(64, 37)
        for each in writes:
            nisa.memset(tile[each], 1.0)
        return to_hbm(tile[read])

    expected = np.full((64, 37), np.nan, np.float32)
    for each in writes:
        expected[each] = 1
    compiled = kernel.compile()
    same(compiled.run(check=False), expected[read])
    assert bool(compiled.check().errors) == np.isnan(expected[read]).any()


@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16])
def test_an_uncleared_accumulator_in_psum_raises_beside_a_loop_on_the_chip(dtype):
    def body(x):
        for _ in range(8):
            nl.ones((128, 512), nl.float32, nl.psum)
        total = ps(128, 4, dtype=dtype)
        for _ in nl.dynamic_range(3):
            total += x
        return total

    compiled = on_tile(body).compile(ONES)
    assert np.isnan(compiled.run(check=False)).all()
    with pytest.raises(opentrn.ProgramError, match="uninitialized data reaches"):
        compiled.run()


def test_a_saved_neff_has_no_fills_of_poison():
    compiled = on_tile(lambda x: (fill_the_chip(), nl.add(sb(128, 4), x))[1]).compile(ONES)
    assert np.isfinite(opentrn.load(compiled.neff).run([ONES])["output0"]).all()


def test_a_tile_that_a_loop_fills_keeps_every_round():
    @nki.jit
    def kernel(x):
        tile = sb(128, 4)
        nl.fori_loop(0, 4, lambda n: nisa.dma_copy(tile[:, nl.ds(n, 1)], x[:, nl.ds(n, 1)]))
        return to_hbm(tile)

    same(kernel(x := normal(128, 4)), x)


def test_an_unwritten_part_of_an_output_is_nan_and_warns_on_every_call():
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="never written"):
            y = half(ONES)
        assert (y[:, :2] == 1).all() and np.isnan(y[:, 2:]).all()


@pytest.mark.parametrize(("kernel", "good", "bad"), STEERED.values(), ids=STEERED)
def test_a_verdict_that_depends_on_the_data_is_not_kept(kernel, good, bad):
    assert np.isfinite(kernel(ONES, good)).all() and not kernel.check(ONES, good).for_all_inputs
    with pytest.raises(opentrn.ProgramError, match="uninitialized"):
        kernel(ONES, bad)


def test_an_unwritten_predicate_is_an_error_even_where_the_source_looks_like_poison():
    @nki.jit
    def kernel(x):
        kept = sb(128, 4, dtype=nl.int32)
        nisa.tensor_copy_predicated(dst=kept, src=nl.load(x), predicate=sb(128, 4, dtype=nl.uint8))
        return to_hbm(kept)

    with pytest.raises(opentrn.ProgramError, match="uninitialized"):
        kernel(np.full((128, 4), -1, np.int32))


def test_other_verdicts_hold_for_all_inputs():
    assert on_tile(nl.exp).check(ONES).for_all_inputs


def test_nans_of_the_kernels_own_making_are_left_to_check():
    kernel = on_tile(lambda x: nl.multiply(x, np.inf))
    assert np.isinf(kernel(ONES)).all() and [finding["kind"] for finding in kernel.check(ONES)] == ["nan"]


def test_each_rank_is_checked():
    kernel = on_tile(lambda x: nl.add(sb(128, 4), x))
    with pytest.raises(opentrn.ProgramError, match="uninitialized"):
        opentrn.on_ranks(2, lambda _: kernel(ONES))


def test_cores_may_store_equal_bytes_and_read_them_back():
    @nki.jit
    def kernel(x):
        between, y = hbm(128, 4), hbm(2, 128, 4)
        nl.store(between, nl.load(x[nl.program_id()]))
        nl.store(y[nl.program_id()], nl.load(between))
        return y

    x = np.stack([ONES, ONES])
    with pytest.warns(RuntimeWarning, match="stores the same bytes"):
        same(kernel[2](x), x)
    x[1, 77, 2] = 5
    with pytest.raises(opentrn.ProgramError, match="race"):
        kernel[2](x)


def test_both_cores_may_copy_their_result_onto_itself():
    @nki.jit
    def kernel(x):
        nisa.dma_copy(y := to_hbm(nl.load(x)), y)
        return y

    with pytest.warns(RuntimeWarning, match="stores the same bytes"):
        same(kernel[2](ONES), ONES)


@pytest.mark.parametrize("use", ["none", "overwritten", "read", "in place", "before an unused load"])
def test_a_racing_load_is_an_error_only_if_its_tile_is_read(use):
    @nki.jit
    def kernel(x):
        y, seen = hbm(128, 4), hbm(128, 4)
        if nl.program_id() == 1:
            nl.store(y, nl.load(x))
            return y, seen
        tile = nl.load(y)
        if use == "overwritten":
            nisa.memset(tile, 1.0)
        if use == "in place":
            nisa.tensor_scalar(tile, tile, nl.add, 1.0)
        nl.store(seen, nl.load(x) if use == "none" else tile)
        if use == "before an unused load":
            nl.load(y)
        return y, seen

    races = {finding["severity"] for finding in kernel[2].check(ONES) if finding["kind"] == "race"}
    assert ("error" in races) == (use not in ("none", "overwritten")) and races


def outcomes(programs, value=None):
    """What the reads see and what is left, in every interleaving. `None` in a program reads, and a number stores."""
    found = set() if any(programs) else {((), (), value)}
    for core, program in enumerate(programs):
        if program:
            rest = [each[1:] if n == core else each for n, each in enumerate(programs)]
            for *seen, last in outcomes(rest, value if program[0] is None else program[0]):
                seen[core] = (value,) * (program[0] is None) + seen[core]
                found.add((*seen, last))
    return found


@pytest.mark.parametrize("seed", range(60))
def test_unordered_stores_are_an_error_exactly_if_the_order_shows(seed):
    random = np.random.default_rng(seed)
    programs = [[float(each) for each in random.choice([1, 1, 2], random.integers(1, 4))] for _ in range(2)]
    for program in programs[: seed % 3]:
        program.insert(random.integers(1, len(program) + 1), None)

    @nki.jit
    def kernel():
        y, seen = hbm(128, 8), hbm(2, 128, 4)
        for value in programs[nl.program_id()]:
            if value is None:
                nl.store(seen[nl.program_id()], nl.load(y[:, ::2]))
            else:
                nl.store(y[:, ::2], nl.full((128, 4), value, nl.float32))
        return y, seen

    assert bool(kernel[2].check().errors) == (len(outcomes(programs)) > 1), programs


def test_an_index_may_be_overwritten_once_its_transfer_is_done():
    @nki.jit
    def kernel(x):
        index, y = sb(1, 1, dtype=nl.int32), hbm(2, 4)
        for row in range(2):
            nisa.memset(index, 5 + row)
            nl.store(y[row : row + 1], nl.load(x[nl.ds(index, 1)]))
        return y

    same(kernel(x := normal(128, 4)), x[5:7])


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x if x else x,
        lambda x: not x,
        lambda x: bool(hbm(1, 1)),
        lambda x: bool(hbm(2, 4)[0]),
        lambda x: x == 1,
        lambda x: np.float32(0) != x,
        lambda x: x == nl.copy(x),
        lambda x: 1.0 in x,
        lambda x: x == [0],
        lambda x: np.dot(x, x),
        lambda x: np.asarray(x),
        lambda x: nisa.register_alloc(0) == 0,
    ],
)
def test_a_run_time_value_in_a_python_condition_is_an_error(body):
    with pytest.raises(nisa.NkiValidationError, match="not known while the kernel is traced") as caught:
        on_tile(body)(ONES)
    assert caught.value.file == __file__


def test_augmented_assignment_writes_in_place():
    def body(x):
        assert x != None  # noqa: E711  The vendor's parser has no `is`.
        view = x[:, :2]
        view += 3.0
        view *= view
        x[:, 3:] -= 2.0
        return x

    same(on_tile(body)(ONES)[0], [16, 16, 1, -1])


def test_a_register_counts_the_rounds_of_a_loop():
    @nki.jit
    def kernel():
        count, y = nisa.register_alloc(0), hbm(1, 1, dtype=nl.int32)
        for _ in nl.dynamic_range(5):
            count += 2
        nisa.register_store(y, count)
        return y

    assert kernel().item() == 10


def sum_by_assignment(x):
    total = nl.zeros(x.shape, x.dtype)
    for _ in nl.dynamic_range(3):
        total = total + x
    return total


def count_down_by_assignment(x):
    left = nisa.register_alloc(3)
    while left:
        left = left - 1
    return x


@pytest.mark.parametrize(("body", "name"), [(sum_by_assignment, "total"), (count_down_by_assignment, "left")])
def test_a_variable_cannot_carry_a_new_value_round_a_loop_on_the_chip(body, name):
    with pytest.raises(nisa.NkiValidationError, match=f"update `{name}` in place") as caught:
        on_tile(body).compile(ONES)
    assert (caught.value.file, caught.value.line) == (__file__, body.__code__.co_firstlineno + 2)


def test_a_loop_on_the_chip_may_use_a_name_again():
    def body(x):
        total = part = nl.copy(x)
        for _ in nl.dynamic_range(3):
            part = x * 2.0
            total += part
        return total

    same(on_tile(body)(ONES), 7 * ONES)


def test_an_array_that_is_passed_twice_is_one_tensor():
    x, y = ONES.copy(), ONES.copy()
    fill(x, y)
    same(np.stack([x[0], y[0]]), [[7, 7, 1, 1], [1, 1, 3, 3]])
    fill(x, x[:])
    same(x[0], [7, 7, 9, 9])


def test_all_arguments_that_are_one_array_see_a_write_to_the_last():
    @nki.jit
    def kernel(a, b, c):
        c[...] = 7.0
        return to_hbm(nl.load(a) + nl.load(b)), c

    x = ONES.copy()
    frozen = x[:]
    frozen.flags.writeable = False
    same(kernel(frozen, x, x)[0], 14 * ONES)
    same(x, 7 * ONES)


def test_written_arguments_may_interleave_but_not_overlap():
    x = np.ones((128, 8), np.float32)
    fill(x[:, ::2], x[:, 1::2])
    same(x[0], [7, 1, 7, 1, 1, 3, 1, 3])
    with pytest.raises(opentrn.InputError, match="`a` and `b` overlap"):
        fill(x[:, :4], x[:, 2:6])


def test_a_write_that_would_be_lost_is_an_error():
    frozen = ONES.copy()
    frozen.flags.writeable = False
    for lost in (frozen, *(np.lib.stride_tricks.as_strided(ONES.copy(), (128, 4), (row, 4)) for row in (0, 12))):
        with pytest.raises(opentrn.InputError, match="writes `b`.* would be lost"):
            fill(ONES.copy(), lost)
    same(nki.jit(lambda a, b: (fill(a, b), b)[1])(ONES.copy(), frozen)[0], [1, 1, 3, 3])
    with pytest.raises(opentrn.InputError, match="return all of `b`"):
        nki.jit(lambda a, b: (fill(a, b), b[:, :2])[1])(ONES.copy(), frozen)


def test_a_write_to_a_numpy_array_under_jit_is_an_error():
    jax = pytest.importorskip("jax")
    kernel = nki.jit(lambda a, b: (fill(a, b), a)[1])
    with pytest.raises(opentrn.InputError, match="writes `b`.* would be lost"):
        jax.jit(lambda a: kernel(a, ONES.copy()))(ONES)


def test_the_default_chip_is_the_machines(monkeypatch):
    assert half.compile(ONES).model.chip == "trn2"
    monkeypatch.setenv("OPENTRN_INSTANCE", "trn1.2xlarge")
    assert half.compile(ONES).model.chip == "trn1"


def test_a_kernel_can_be_given_another_chip():
    assert nki.jit(half, platform_target="trn1").compile(ONES).model.chip == "trn1"
    assert half.compile(ONES).model.chip == "trn2"


def test_a_misspelt_option_is_an_error():
    with pytest.raises(nisa.NkiValidationError, match="`platfrom_target`; did you mean `platform_target`"):
        nki.jit(platfrom_target="trn1")
    with pytest.raises(opentrn.InputError, match="platform_target is 'trn4'"):
        nki.jit(platform_target="trn4")
    with pytest.raises(TypeError, match="strcit"):
        on_tile(nl.copy).compile(ONES).run(strcit=True)


def test_a_launch_on_two_cores_is_refused_where_a_logical_core_has_one(monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    with pytest.raises(opentrn.InputError, match="NEURON_LOGICAL_NC_CONFIG"):
        nki.jit(lambda x: None)[2](ONES)


def test_the_indices_of_dma_compute_must_be_unique():
    @nki.jit
    def scatter_add(table, indices):
        rows = table.vector_select(0, nl.load(indices))
        nisa.dma_compute(rows, [rows, nl.ones((128, 4), nl.float32)], nl.add)

    table, indices = ONES.copy(), np.arange(128, dtype=np.uint32)[:, None]
    scatter_add(table, indices)
    same(table, 2 * ONES)
    indices[99] = 3
    with pytest.raises(opentrn.ProgramError, match=r"must be unique\n.*test_nki_defaults.py"):
        scatter_add(table, indices)


@pytest.mark.parametrize("count", [20, 512, 700, 1024])
@pytest.mark.parametrize("local", [False, True])
def test_an_index_past_the_end_of_a_gather_is_an_error(count, local):
    @nki.jit
    def kernel(x, indices):
        if not local:
            return to_hbm(nl.gather_flattened(nl.load(x), nl.load(indices)))
        nisa.local_gather(result := sb(16, 32), nl.load(x), nl.load(indices))
        return to_hbm(result)

    x, indices = normal(16, count), np.full((16, 2), count - 1, np.uint16)
    assert (kernel(x, indices) == x[:, -1:]).all()
    indices[3, 1] = count
    with pytest.raises(opentrn.ProgramError, match="past the end of its data|uninitialized data reaches"):
        kernel(x, indices)


UNPORTABLE = {
    "nl-mod": lambda x: nl.mod(x, x),
    "nl-divide": lambda x: x / 2.0,
    "scalar-power": lambda x: nl.power(x, 2.0),
    "broadcast": lambda x: nl.multiply(x[:, :1], x[:1]),
    "untransposed-matmul": lambda x: nl.matmul(x, x[:4]),
    "random-seed": lambda x: (nl.random_seed(nl.zeros((1, 1), nl.uint32)), x)[1],
    "kernel-e4m3fn": lambda x: (nl.ndarray((1, 1), nl.float8_e4m3fn), x)[1],
    "recast-select": lambda x: (hbm().view(nl.int32).vector_select(0, sb(128, 1, dtype=nl.uint32)), x)[1],
}


@pytest.mark.parametrize("rule", UNPORTABLE)
def test_what_the_vendor_rejects_warns_and_under_strict_raises(rule, monkeypatch):
    kernel = on_tile(UNPORTABLE[rule])
    with pytest.warns(opentrn.PortabilityWarning) as caught:
        kernel(ONES)
    assert [(each.message.rule, each.filename) for each in caught] == [(rule, __file__)]
    with pytest.raises(opentrn.Error, match=rule):
        kernel.compile(ONES).run(strict=True)
    monkeypatch.setenv("OPENTRN_STRICT", "1")
    with pytest.raises(opentrn.Error, match=rule):
        kernel(ONES)


def test_composed_functions_are_portable():
    on_tile(lambda x: nl.where(x, nl.softmax(nl.tan(x)), nl.floor(nl.rms_norm(x, x, 1, 4))))(ONES)


def test_loops_that_differ_between_the_cores_are_not_portable():
    with pytest.warns(opentrn.PortabilityWarning, match="unequal-control-flow"):
        nki.jit(lambda: nl.program_id() and nl.fori_loop(0, 2, lambda _: None) or None)[2]()


@pytest.mark.parametrize("skipped", [0, 1, 16])
def test_an_indirect_transpose_warns_only_if_it_mixes_valid_and_skipped_indices(skipped):
    @nki.jit
    def kernel(x, indices):
        tile = nl.zeros((128, 16), x.dtype)
        nisa.dma_transpose(tile, x.vector_select(0, nl.load(indices)), oob_mode=nisa.oob_mode.skip)
        return to_hbm(tile)

    indices = np.arange(16, dtype=np.uint32)[:, None]
    indices[:skipped] = 999
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel(normal(16, 128, dtype=np.float16), indices)
    assert [each.message.rule for each in caught] == ["gather-transpose-skip"] * (skipped == 1)

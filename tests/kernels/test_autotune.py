"""`autotune`, against trying every variant by hand, and compiling from shapes alone."""

import itertools
import math
import random

import jax
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import opentrn
import pytest
from nki_bench import hbm, normal, sb
from opentrn._autotune.space import Space

X = normal(128, 2048)
pytestmark = pytest.mark.filterwarnings("error")


@nki.jit
def double(x, width=64, fault=None):
    assert x.shape[1] % width == 0, "the width must divide the row"
    y = hbm(*x.shape)
    for start in range(0, x.shape[1], width):
        part = np.s_[:, start : start + width]
        if fault == "forgets":
            nl.store(y[part], nl.load(x[part]))
        elif fault == "reads nothing":
            nl.store(y[part], sb(128, width))
        else:
            nl.store(y[part], nl.multiply(nl.load(x[part]), 2.0))
    return y


def test_it_finds_what_trying_each_finds():
    widths = [16, 100, 256, 1024, 2048]
    tuning = opentrn.autotune(double, {"width": widths}, (X,), expected=lambda x: 2 * x)
    times = {width: double.profile(X, width).total_ns for width in widths if width != 100}
    assert [variant.parameters["width"] for variant in tuning.variants] == [*sorted(times, key=times.get), 100]
    assert tuning.best.checked and tuning.best.total_ns == min(times.values())
    assert "must divide" in tuning.variants[-1].error and "must divide" in str(tuning)
    np.testing.assert_array_equal(tuning(X), 2 * X)


def test_a_refusal_with_no_message_shows_its_line():
    @nki.jit
    def picky(x, width):
        if width < 64:
            raise ValueError
        return double(x, width)

    assert "raise ValueError" in opentrn.autotune(picky, {"width": [32, 64]}, (X,), expected=2 * X).variants[-1].error


@pytest.mark.parametrize(("fault", "why"), [("forgets", "elements of result 0 differ"), ("reads nothing", "uninit")])
def test_a_faster_variant_that_is_wrong_does_not_win(fault, why):
    with pytest.warns(RuntimeWarning, match=f"1 faster variants are wrong(?s:.*){why}"):
        tuning = opentrn.autotune(double, [{}, {"width": 512, "fault": fault}], (X,), expected=2 * X)
    assert tuning.best.parameters == {} and why in tuning.variants[0].error
    with pytest.raises(opentrn.ProgramError, match="no variant gives"):
        opentrn.autotune(double, {"fault": [fault]}, (X,), expected=2 * X)


@pytest.mark.parametrize("order", [1, -1])
def test_with_nothing_expected_variants_must_agree(order):
    assert opentrn.autotune(double, {"width": [16, 512][::order]}, (X,)).best.parameters == {"width": 512}
    with pytest.raises(opentrn.ProgramError, match="two variants disagree"):
        opentrn.autotune(double, [{}, {"width": 512, "fault": "forgets"}][::order], (X,))


def test_one_huge_value_excuses_no_other():
    x = X.copy()
    x[0, 0] = 1e30
    expected = 2 * x
    expected[5, 7] += 0.01
    with pytest.raises(opentrn.ProgramError, match=r"1 of the 262144 elements.*\[5, 7\]"):
        opentrn.autotune(double, {"width": [512]}, (x,), expected=expected)
    assert opentrn.autotune(double, {"width": [512]}, (x,), expected=expected, atol=0.02).best.checked


def test_a_written_argument_is_checked_and_the_callers_is_kept():
    @nki.jit
    def increment(x, engine):
        tile = nl.load(x)
        nisa.tensor_scalar(tile, tile, nl.add, 1.0, engine=engine)
        nl.store(x, tile)

    x = X.copy()
    engines = {"engine": [nisa.engine.vector, nisa.engine.scalar]}
    assert opentrn.autotune(increment, engines, (x,), expected=X + 1).best.checked
    with pytest.raises(opentrn.ProgramError):
        opentrn.autotune(increment, engines, (x,), expected=X)
    np.testing.assert_array_equal(x, X)


@nki.jit
def double_and_keep(x, kept, width=64, keeps="all"):
    if keeps != "nothing":
        for start in range(0, x.shape[1] if keeps == "all" else width, width):
            nl.store(kept[:, start : start + width], nl.load(x[:, start : start + width]))
    return double(x, width)


@pytest.mark.parametrize("keeps", ["a part", "nothing"])
def test_a_kernel_that_returns_has_what_it_writes_checked_too(keeps):
    args = (X, np.zeros_like(X))
    space = [{}, {"width": 512, "keeps": keeps}]
    for expected in (None, 2 * X):
        assert opentrn.autotune(double_and_keep, {"width": [64, 512]}, args, expected=expected).best.checked
        with pytest.raises(opentrn.ProgramError, match="two variants disagree"):
            opentrn.autotune(double_and_keep, space, args, expected=expected)
    with pytest.warns(RuntimeWarning, match="1 faster variants are wrong"):
        assert opentrn.autotune(double_and_keep, space, args, expected=(2 * X, X)).best.parameters == {}


@pytest.mark.parametrize("seed", range(10))
def test_a_large_space_is_searched_within_the_budget(seed):
    aim = [random.Random(seed * 3 + n).randrange(12) for n in range(3)]
    seen = []

    def measure(point):
        seen.append(point)
        return math.inf if point != tuple(aim) and sum(point) % 7 == 0 else math.dist(point, aim)

    times = Space(dict.fromkeys("abc", range(12))).search(measure, 200, seed)
    assert len(seen) == len(set(seen)) == 200 and min(times.values()) == 0


@pytest.mark.parametrize(
    ("space", "more", "message"),
    [
        ({"width": 512}, {}, "`width` needs a list"),
        ({"width": []}, {}, "from 1 to"),
        ({"width": itertools.count()}, {}, "from 1 to"),
        ({"width": [512, 100]}, {}, "only one variant runs"),
        ([512], {}, "list of dicts"),
        ({"width": [100]}, {}, "(?s)none of the 1 variants compiles.*must divide"),
        ({"width": [512]}, {"kwargs": {"width": 1}}, "both in the space"),
        ({"width": [512]}, {"args": X}, "must be a tuple"),
        ({"width": [512]}, {"budget": 0}, "at least 1"),
        ({"width": [512]}, {"expected": lambda x: None}, "no result to check"),
        ({"width": [512]}, {"args": [opentrn.Placeholder(X.shape, "float32")]}, "needs arrays with values"),
    ],
)
def test_mistakes_are_named(space, more, message):
    with pytest.raises(opentrn.InputError, match=message):
        opentrn.autotune(double, space, **{"args": (X,), **more})


def test_parameters_stay_text_in_a_notebook():
    page = opentrn.autotune(double, {"fault": ["<b>"]}, (X,), expected=2 * X)._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize(
    "stand_in",
    [
        opentrn.Placeholder(X.shape, nl.float32),
        opentrn.Placeholder(list(X.shape), np.float32),
        opentrn.Placeholder(X.shape, "float32"),
        jax.ShapeDtypeStruct(X.shape, X.dtype),
    ],
)
def test_shapes_alone_give_the_same_program(stand_in):
    assert double.compile(stand_in).neff == double.compile(X).neff
    assert double.profile(stand_in).total_ns == double.profile(X).total_ns
    assert not double.check(stand_in).errors and double.check(stand_in, fault="reads nothing").errors
    with pytest.raises(opentrn.InputError, match="`x` has only a shape"):
        double(stand_in)


def test_a_placeholder_can_be_larger_than_memory_that_is_used():
    corner = nki.jit(lambda x: double(x[:128, :64]))
    assert corner.profile(opentrn.Placeholder((2**15, 2**14), "float32")).total_ns > 0

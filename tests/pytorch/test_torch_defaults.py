"""Under `torch.compile`, what is an error in eager PyTorch is one on the chip, and nothing slips onto the CPU."""

import os
import subprocess
import sys
import threading

import opentrn
import pytest
from opentrn import nki
from opentrn.nki import language as nl

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

TABLE = torch.arange(24.0).reshape(8, 3)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("OPENTRN_CACHE", "off")
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="opentrn", dynamic=False, options=options)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (IndexError, RuntimeError) as error:
        return error


def assert_as_eager(function, fast, *arguments):
    expected, got = outcome(function, *arguments), outcome(fast, *arguments)
    if isinstance(expected, Exception):
        assert isinstance(got, type(expected)) and isinstance(got, opentrn.ProgramError)
        assert "test_torch_defaults.py" in str(got)
    else:
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: torch.nn.functional.embedding(i, x),
        lambda x, i: x[i],
        lambda x, i: x.t()[:, i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[:, None]),
        lambda x, i: x.scatter_add(0, i[:, None], x),
        lambda x, i: x.index_put([i], x[0]),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_copy(0, i, x[:2]),
        lambda x, i: torch.nn.functional.cross_entropy(x.t()[:2], i),
        lambda x, i: torch.nn.functional.max_unpool1d(x[None, :2, :2], i.expand(1, 2, 2), 4),
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(function):
    fast = compiled(function)
    for index in (0, 7, 8, -1, -8, -9, -100, 2**32, -(2**63)):
        assert_as_eager(function, fast, TABLE, torch.tensor([1, index]))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "function, right, wrong",
    [
        (lambda x, i: torch.nn.functional.one_hot(i, 2) * x, [1, 0], [[1, 2], [1, -1]]),
        (lambda x, p: torch.bernoulli(p) * x, [1.0, 0.0], [[1.5, 0.0], [-torch.inf, 0.0], [torch.nan, 0.0]]),
        (lambda x, p: torch.nn.functional.binary_cross_entropy(x * p, x), [1.0, 0.5], [[3.0, 0.0], [-0.1, 0.0]]),
        (lambda x, p: torch.nn.functional.binary_cross_entropy(x, p), [1.0, 0.5], [[2.0, 0.0]]),
    ],
)
def test_a_class_or_a_probability_out_of_range_raises_as_in_eager(function, right, wrong, trains):
    x, fast = torch.full([2], 0.5, requires_grad=trains), compiled(function)
    torch.testing.assert_close(fast(x, torch.tensor(right)), function(x, torch.tensor(right)), rtol=1e-4, atol=0)
    for values in wrong:
        for each in (function, fast):
            with pytest.raises(RuntimeError):
                each(x, torch.tensor(values))


def test_a_failed_update_leaves_its_tensor_alone():
    x = TABLE.clone()
    with pytest.raises(IndexError, match="index 9 is out of bounds for dimension 0 with size 8"):
        compiled(lambda x, i: x.index_put_([i], x[0]))(x, torch.tensor([1, 9]))
    assert torch.equal(x, TABLE)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a // b,
        lambda a, b: 7 % b,
        lambda a, b: a.fmod(b),
        lambda a, b: a.div(b, rounding_mode="trunc"),
        lambda a, b: a / b,
    ],
)
def test_an_integer_division_by_zero_raises_as_in_eager(function):
    fast = compiled(function)
    for divisor in (0, -3, 2**32):
        assert_as_eager(function, fast, torch.tensor([7, -7]), torch.tensor([2, divisor]))


def test_exact_and_small_results():
    def function(n, x):
        powers = torch.ldexp(torch.ones(50), n)
        return powers, powers.log2().floor(), (x * x).sqrt().int(), x / x, (10 ** x[:10]).log10(), n.exp2()

    arguments = torch.arange(-20, 30), torch.arange(1.0, 301)
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), rtol=0, atol=0)
    x = torch.linspace(-3, 9, 200)
    torch.testing.assert_close(compiled(torch.erfc)(x), x.erfc(), rtol=3e-5, atol=0)


def test_rounding_to_decimals_gives_the_bits_of_eager():
    def function(x):
        return [x.round(decimals=decimals) for decimals in (-2, 1, 3)]

    x = torch.arange(-3000.0, 3000) / 8
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_float64_input_beyond_float32_is_an_error():
    fast = compiled(lambda x: x / 2)
    assert fast(torch.tensor([torch.inf], dtype=torch.float64)).isinf()
    with pytest.raises(opentrn.InputError, match=r"1e\+300"):
        fast(torch.tensor([1e300], dtype=torch.float64))


@nki.jit
def square(x):
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(result, nl.multiply(nl.load(x), nl.load(x)))
    return result


@nki.jit
def square_in_place(x):
    nl.store(x, nl.multiply(nl.load(x), nl.load(x)))


def squared_in_place(x):
    x = x.clone()
    square_in_place(x)
    return x


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("kernel", [square, squared_in_place], ids=["returned", "in place"])
def test_a_gradient_through_a_kernel_is_an_error_at_backward(wrap, kernel):
    function = wrap(lambda x: (kernel(x) + x, 3 * x))
    x = torch.full((4, 4), 2.0, requires_grad=True)
    function(x)[1].sum().backward()
    assert x.grad.unique().tolist() == [3]
    result = function(x)[0]
    assert result.unique().tolist() == [6]
    with pytest.raises(RuntimeError, match="the kernel square.* has no gradient"):
        result.sum().backward()


def test_no_call_slips_onto_the_cpu_at_the_recompile_limit():
    fast = compiled(lambda x: x + 1)

    def call_with_every_size():
        with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
            for size in range(2, 7):
                fast(torch.ones(size))

    with opentrn.reports() as reports:
        thread = threading.Thread(target=call_with_every_size)
        thread.start()
        thread.join()
    assert len(reports) == 5


def test_no_call_slips_onto_the_cpu_where_dynamo_suppresses_errors():
    with torch._dynamo.config.patch(suppress_errors=True):
        fast = compiled(lambda x: x.lgamma())
        for _ in range(2):
            with pytest.raises(opentrn.UnsupportedError, match="aten.lgamma"):
                fast(TABLE)
        with pytest.raises(opentrn.InputError, match="taget"):
            compiled(lambda x: x + 1, taget="trn1")(TABLE)


def test_portability_warnings_name_the_line_and_spare_our_own_forms(monkeypatch):
    def function(x):
        return torch.nn.functional.dropout(x).sort().values

    with pytest.warns(opentrn.PortabilityWarning) as caught:
        compiled(function)(TABLE)
    found = [(each.message.code, each.filename) for each in caught if each.category is opentrn.PortabilityWarning]
    assert found == [("NCC_EVRF029", __file__)]
    monkeypatch.setenv("OPENTRN_STRICT", "1")
    with pytest.raises(opentrn.UnsupportedError, match="NCC_EVRF029"):
        compiled(function)(TABLE[1:])


@pytest.mark.parametrize(
    "call, strict, status, said",
    [
        ("model.extra_repr()", "0", 0, True),
        ("model.extra_repr()", "1", 3, True),
        ("model(torch.ones(2))", "1", 0, False),
    ],
)
def test_a_process_that_ran_nothing_on_the_chip_says_so(call, strict, status, said):
    script = f"import torch; model = torch.compile(torch.nn.ReLU(), backend='opentrn'); {call}; print('done')"
    settings = os.environ | {"OPENTRN_STRICT": strict}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=settings)
    assert (done.returncode, done.stdout, "nothing ran on the chip" in done.stderr) == (status, "done\n", said)


@pytest.mark.parametrize("device", ["cpu", "neuron"])
def test_a_script_says_if_its_tensors_stayed_on_the_cpu(device, tmp_path):
    (tmp_path / "train.py").write_text(f"import torch; print(torch.ones(2, device='{device}').sum().item())")
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2.0\n")
    assert ("PyTorch in train.py ran nothing on the chip" in done.stderr) == (device == "cpu")

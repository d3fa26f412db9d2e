"""`torch.compile(backend="opentrn")` against eager PyTorch on the CPU."""

import functools
import os
import sys

import opentrn
import pytest
from harness import EXAMPLES

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
sys.path.insert(0, str(EXAMPLES))

from torch_operations import CASES  # noqa: E402

# Tracing takes PyTorch seconds for each, so the rest wait for OPENTRN_ALL_TESTS=1.
QUICK = ["promotion", "indexing", "pooling"]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("OPENTRN_CACHE", "off")
    monkeypatch.setattr(opentrn.Model, "run", functools.partialmethod(opentrn.Model.run, check=True))
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="opentrn", fullgraph=True, dynamic=dynamic, options=options)


def with_gradients(function, arguments):
    results = function(*arguments)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    roots = [result for result in results if result.requires_grad]
    weights = [torch.arange(root.numel()).cos().reshape(root.shape) for root in roots]
    leaves = [argument for argument in arguments if argument.requires_grad]
    return results, torch.autograd.grad(roots, leaves, weights) if roots else ()


@pytest.mark.parametrize("name", CASES if os.environ.get("OPENTRN_ALL_TESTS") else QUICK)
def test_operations_and_their_gradients(name):
    function, *arguments = CASES[name]()
    with opentrn.reports() as reports:
        got = with_gradients(compiled(function), arguments)
    assert reports and all(report["instructions"] > 0 and not report["fallbacks"] for report in reports)
    torch.testing.assert_close(got, with_gradients(function, arguments), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_cnn_trains_as_on_the_cpu():
    import torch_train_cnn

    expected = torch_train_cnn.train(None, steps=4)
    torch.testing.assert_close(torch_train_cnn.train("opentrn", steps=4), expected, rtol=1e-3, atol=0)


@torch.no_grad()
def test_the_fused_layers_of_inference():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

    def function(x, padding):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding)

    arguments = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)


def test_an_optimizer_can_be_compiled_too():
    ours, expected = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    steps = (
        torch.compile(torch.optim.AdamW([ours], 0.1).step, backend="opentrn"),
        torch.optim.AdamW([expected], 0.1).step,
    )
    with opentrn.reports() as reports:
        for step in steps * 2:
            ours.grad = expected.grad = torch.arange(5.0)
            step()
    assert len(reports) == 2
    torch.testing.assert_close(ours, expected)


def test_sizes_and_strides_may_change_between_calls():
    def function(x, n):
        return (x.reshape(-1)[:n] * x.shape[0]).cumsum(0), x.t() * 2

    fast = compiled(function, dynamic=True)
    for x, n in [(torch.randn(3, 4), 5), (torch.randn(127, 2), 129), (torch.randn(6, 10)[1:, ::2], 7)]:
        torch.testing.assert_close(fast(x, n), function(x, n), rtol=1e-4, atol=1e-3, check_stride=True)


def test_inputs_are_updated_and_views_share_memory():
    def function(x):
        x[1:] += 1
        return x[2:].t()

    x = torch.zeros(4, 3)
    compiled(function)(x).mul_(5)
    assert x[:, 0].tolist() == [0, 1, 5, 5]


def test_random_numbers_follow_the_seed():
    function = compiled(lambda x: (torch.nn.functional.dropout(x, 0.25), torch.randn(4097)))
    runs = [(torch.manual_seed(seed), function(torch.ones(4097)))[1] for seed in (1, 1, 2)]
    dropped, normal = runs[0]
    assert torch.equal(dropped, runs[1][0]) and not torch.equal(dropped, runs[2][0])
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert [dropped.mean(), normal.mean(), normal.std()] == pytest.approx([1, 0, 1], abs=0.05)


def test_an_unknown_operation_is_named_or_falls_back_on_request():
    def function(x):
        return torch.lgamma(x * x) + 1

    x = torch.randn(5)
    with pytest.raises(Exception, match=r"aten.lgamma.default, from .*test_torch.py:\d+\n.*cpu_fallback"):
        compiled(function)(x)
    with opentrn.reports() as reports:
        torch.testing.assert_close(compiled(function, cpu_fallback=True, target="trn1")(x), function(x))
    assert [report["chip"] for report in reports] == ["trn1", "trn1"]
    assert "the CPU ran aten.lgamma.default" in reports[0]["fallbacks"][0]["why"]
    with pytest.raises(Exception, match="'autocast' is not an option"):
        compiled(function, autocast="all")(x)


def test_a_kernel_becomes_part_of_the_graph():
    from nki_in_frameworks import scaled_product

    def function(x, w):
        return scaled_product(x.tanh(), w, 0.5) @ w.t()

    x, w = torch.randn(100, 30), torch.randn(100, 70)
    with opentrn.reports() as reports:
        got = compiled(function, target="trn1")(x, w)
    assert len(reports) == 1
    torch.testing.assert_close(got, 0.5 * x.tanh().t() @ w @ w.t(), rtol=1e-4, atol=1e-3)


def test_a_kernel_may_be_given_a_gradient():
    from nki_in_frameworks import scaled_product

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return scaled_product(x, x, 1.0)

        @staticmethod
        def backward(context, gradient):
            return gradient

    x = torch.randn(4, 4, requires_grad=True)
    compiled(lambda x: Product.apply(x))(x).sum().backward()
    assert torch.equal(x.grad, torch.ones(4, 4))


@pytest.mark.parametrize("cores", [1, 2])
def test_a_kernel_may_update_its_argument_and_take_two_cores(cores):
    import nki
    import nki.isa as nisa
    import nki.language as nl

    @nki.jit
    def double_a_row(x):
        row, tile = nl.program_id(0), nl.ndarray((1, 5), dtype=x.dtype, buffer=nl.sbuf)
        nisa.dma_copy(dst=tile, src=x[row : row + 1])
        nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=2.0)
        nisa.dma_copy(dst=x[row : row + 1], src=tile)
        return x

    x = torch.ones(3, 5)
    got = compiled(lambda x: double_a_row[cores](x).sum(1))(x)
    assert x[:, 0].tolist() == (got / 5).tolist() == [2, cores, 1]

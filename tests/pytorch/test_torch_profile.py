"""`opentrn.profile()`, against `modelled_time` of the whole and of each part alone."""

import functools
import inspect
import re
import sys

import opentrn
import pytest
from opentrn import nki
from opentrn.nki import language as nl

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.usefixtures("on_the_chip")
compiled = functools.partial(torch.compile, backend="neuron", fullgraph=True)
WAYS = pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["eager", "compiled"])


@nki.jit
def doubled(x):
    y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for column in range(0, x.shape[1], 2):
        nl.store(y[:, column : column + 2], nl.multiply(nl.load(x[:, column : column + 2]), 2.0))
    return y


class Doubling(nn.Module):
    def forward(self, x):
        return doubled(x)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up = nn.Linear(64, inner)
        self.down = nn.Linear(inner, 64)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Stack(nn.Module):
    def __init__(self, *layers, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.call = call
        self.to("neuron")

    def forward(self, x):
        for layer in self.layers[: len(self.layers)]:
            x = self.call(layer, x)
        return x


def rows():
    return torch.ones(128, 64).to("neuron")


def time_of(function, *arguments):
    with opentrn.modelled_time() as times:
        _kept = function(*arguments)
    return times.total_ns


def profile_of(model, backward=False):
    x = rows()
    with opentrn.modelled_time() as times, opentrn.profile() as profile, torch.set_grad_enabled(backward):
        y = model(x)
        if backward:
            y.sum().backward()
    assert profile.total_ns == pytest.approx(times.total_ns)
    assert profile.executions == len(times)
    assert sum(each.own_ns for each in profile.modules.values()) == pytest.approx(times.total_ns)
    return profile


@WAYS
@pytest.mark.parametrize("backward", [False, True])
def test_it_finds_the_slowest_layer_and_its_line(wrap, backward):
    model = Stack(Block(64), Block(4096), Block(64))
    profile = profile_of(wrap(model), backward)
    modules = profile.modules
    assert [*modules][:2] == ["Stack", "layers.1"]
    assert modules["layers.1.up"].kind == "Linear"
    assert bool(modules["layers.1.up"].backward_ns) == backward
    with torch.set_grad_enabled(backward):
        alone = time_of(wrap(model.layers[1]), rows())
    assert modules["layers.1"].forward_ns == pytest.approx(alone, rel=0.4)
    assert next(iter(profile.lines)) == f"{__file__}:{inspect.getsourcelines(Block.forward)[1] + 1}"
    assert re.search(r"%.* layers\.1 \(Block\)\n.*    (up|down) \(Linear\)", str(profile))
    assert "layers.* (2 x Block)" in str(profile)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LayerNorm(64, elementwise_affine=False)], ids=str)
def test_a_result_that_is_dropped_takes_its_time(last):
    model = Stack(Block(256), last).requires_grad_(False)
    x = rows()
    with opentrn.modelled_time() as times:
        model(x)
    with opentrn.profile() as profile:
        model(x)
    assert times.total_ns == pytest.approx(profile.total_ns)
    # Layer normalisation then stores its statistics too.
    assert times.total_ns == pytest.approx(time_of(model, x), rel=0.1)


def test_layers_that_share_a_compiled_graph_keep_their_names():
    modules = profile_of(Stack(*(compiled(Block(256)) for _ in range(2))), backward=True).modules
    assert modules["layers.0.down"].forward_ns > 0 and modules["layers.0.down"].backward_ns > 0
    assert modules["layers.1.down"].forward_ns > 0 and modules["layers.1.down"].backward_ns > 0


@WAYS
def test_different_models_keep_their_times_apart(wrap):
    teacher = Stack(Block(4096), nn.ReLU())
    student = Stack(Block(64), nn.Tanh())
    other = nn.ModuleDict({"layers": nn.ModuleList([Block(64)])}).to("neuron")
    other.forward = other.layers[0].forward
    calls = [wrap(teacher), wrap(student), other]
    profile = profile_of(lambda x: sum(call(x) for call in calls))
    modules = profile.modules
    assert modules["Stack.layers.0"].total_ns > 3 * modules["Stack#2.layers.0"].total_ns
    assert modules["Stack#2"].kind == "Stack" and modules["ModuleDict.layers.0.up"].total_ns > 0
    assert profile.diff(profile).keys() == modules.keys()


def test_compiled_layers_that_are_alike_take_equal_times():
    modules = profile_of(compiled(Stack(*(Block(256) for _ in range(3))))).modules
    assert modules["layers.0.up"].total_ns == pytest.approx(modules["layers.2.up"].total_ns)


def test_what_a_checkpoint_repeats_is_backward_time():
    plain = profile_of(Stack(Block(1024)), backward=True).modules["layers.0.up"]
    call = functools.partial(checkpoint, use_reentrant=False)
    repeated = profile_of(Stack(Block(1024), call=call), backward=True).modules["layers.0.up"]
    assert repeated.forward_ns == pytest.approx(plain.forward_ns, rel=0.1)
    assert repeated.backward_ns > plain.backward_ns + plain.forward_ns / 2


@WAYS
def test_a_kernel_belongs_to_its_caller(wrap):
    before = profile_of(wrap(Stack(Block(64), nn.Identity())))
    after = profile_of(wrap(Stack(Block(64), Doubling())))
    alone = doubled.profile(rows()).total_ns
    assert after.diff(before)["layers.1"] == (0, pytest.approx(alone, rel=0.3))
    assert re.search(r"\+\S+ us +layers\.1 \(Doubling\)", str(after.diff(before)))


def test_the_chip_puts_a_kernels_argument_in_order():
    x = torch.randn(64, 128).to("neuron").T
    assert time_of(doubled, x) == pytest.approx(time_of(x.contiguous) + time_of(doubled, rows()))
    assert torch.equal(doubled(x).cpu(), 2 * x.cpu())


def test_an_optimiser_has_a_row_and_blocks_nest():
    model = Stack(Block(64))
    optimizer = torch.optim.SGD(model.parameters())
    with opentrn.profile() as outer:
        model(rows()).sum().backward()
        with opentrn.profile() as inner:
            optimizer.step()
    assert [*inner.modules] == ["SGD"]
    assert outer.modules["SGD"].total_ns == pytest.approx(inner.total_ns)
    assert outer.modules["Stack"].backward_ns > 0


def test_it_says_when_it_has_nothing_to_see(monkeypatch):
    with opentrn.profile() as profile:
        Block(64)(torch.ones(64))
    assert "nothing of PyTorch's ran on the chip" in str(profile)
    with monkeypatch.context() as patched, pytest.raises(opentrn.UnsupportedError, match="is for PyTorch"):
        patched.delitem(sys.modules, "torch")
        opentrn.profile().__enter__()

"""Training and inference on the neuron device, eager and compiled, against the CPU."""

import copy
import functools
import subprocess
import sys
import tomllib

import pytest
from harness import EXAMPLES, ROOT
from opentrn import nki
from opentrn.nki import language as nl

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
sys.path.insert(0, str(EXAMPLES))

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_operations import CASES  # noqa: E402
from torch_samples import assert_agree, converted, on_device, with_gradients  # noqa: E402

pytestmark = [pytest.mark.usefixtures("on_the_chip"), pytest.mark.filterwarnings("ignore::opentrn.PortabilityWarning")]

SMALL = {
    "vocab_size": 131,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
compiled = functools.partial(torch.compile, backend="neuron", fullgraph=True)
on_cpu_tensors = functools.partial(torch.compile, backend="opentrn", fullgraph=True)


def programs(reports):
    return {report["program"]["digest"] for report in reports}


@pytest.mark.filterwarnings("ignore:the neuron device computes float64")
@pytest.mark.parametrize("name", CASES)
def test_operations_and_their_gradients(name):
    function, *arguments = CASES[name]()
    moved = converted(on_device, arguments)
    expected = with_gradients(function, arguments, {})
    with torch.device("neuron"):
        assert_agree(with_gradients(function, moved, {}), expected)


@pytest.mark.parametrize(
    "optimizer, settings",
    [
        ("AdamW", {}),
        ("AdamW", {"foreach": True, "amsgrad": True}),
        ("AdamW", {"fused": True}),
        ("Adam", {"fused": True, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        ("SGD", {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"foreach": True, "momentum": 0.9}),
        ("RMSprop", {}),
        ("Adafactor", {}),
    ],
)
def test_optimizers_train_as_on_the_cpu_and_compile_only_at_first(optimizer, settings, on_the_chip):
    def train(model, x):
        stepper = getattr(torch.optim, optimizer)(model.parameters(), 0.01, **settings)
        schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.9)
        for _ in range(6):
            stepper.zero_grad()
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            stepper.step()
            schedule.step()
            counts.append(len(programs(on_the_chip)))
        return model.state_dict()

    model, x, counts = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(5, 6), []
    expected = train(copy.deepcopy(model), x)
    got = train(model.to("neuron"), x.to("neuron"))
    torch.testing.assert_close(got, expected, check_device=False, rtol=1e-4, atol=1e-5)
    assert 0 < counts[-1] == counts[-4]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(
            nn.Conv1d(4, 3, 3), nn.BatchNorm1d(3), nn.AdaptiveMaxPool1d(4), nn.Upsample(7, mode="linear")
        ),
        lambda: nn.LSTM(8, 3, bidirectional=True),
        lambda: nn.GRU(8, 3),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    ],
)
def test_layers_and_their_buffers(layer):
    def run(model, x):
        results = with_gradients(lambda x, *_: model(x), [x.requires_grad_(), *model.parameters()], {})
        return results + [buffer.cpu() for buffer in model.buffers()]

    model, x = layer(), torch.randn(2, 4, 8)
    assert_agree(run(copy.deepcopy(model).to("neuron"), x.to("neuron")), run(model, x))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast_and_the_gradient_scaler(wrap):
    def forward(x):
        hidden = model(x)
        return hidden, functional.scaled_dot_product_attention(hidden, x, x).softmax(-1)

    model, x = nn.Linear(8, 8).to("neuron"), torch.randn(2, 4, 8, device="neuron")
    stepper, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("neuron", growth_interval=1)
    history, forward = [], wrap(forward)
    for factor in (1, torch.inf):
        before = model.weight.clone()
        with torch.autocast("neuron", torch.bfloat16):
            hidden, chances = forward(x)
        scaler.scale(chances[..., 0].sum() * factor).backward()
        scaler.step(stepper)
        scaler.update()
        history.append((torch.equal(model.weight, before), scaler.get_scale()))
    assert (hidden.dtype, chances.dtype, model.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert history == [(False, 2**17), (True, 2**16)]


@pytest.mark.parametrize("device, wrap", [("neuron", lambda f: f), ("neuron", compiled), ("cpu", on_cpu_tensors)])
@pytest.mark.parametrize("learns_mask", [False, True])
def test_attention_stays_in_bf16(device, wrap, learns_mask, tmp_path, monkeypatch):
    def attend(query, key, value, mask):
        return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    monkeypatch.setenv("OPENTRN_SAVE_NEFFS", str(tmp_path))
    given = [torch.randn(1, heads, 9 + learns_mask, 16).bfloat16().requires_grad_() for heads in (4, 2, 2)]
    given.append(torch.randn(9 + learns_mask).bfloat16()[None].requires_grad_(learns_mask))
    got = with_gradients(wrap(attend), [x.detach().to(device).requires_grad_(x.requires_grad) for x in given], {})
    expected = with_gradients(attend, [x.float() for x in given], {})
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=0.02, atol=0.03)
    text = "".join(path.read_text() for path in tmp_path.glob("*.hlo"))
    operands = []
    for path in tmp_path.glob("*.hlo"):
        lines = [line.removeprefix("  ROOT").split() for line in path.read_text().splitlines()]
        types = {line[0]: line[2].partition("[")[0] for line in lines if line[1:2] == ["="]}
        dots = [line for line in lines if line[3:4] and line[3].startswith("dot(")]
        operands += [types[name.removeprefix("dot(").strip(",)")] for line in dots for name in line[3:5]]
    assert len(operands) >= 12 and set(operands) == {"bf16"}, text


@pytest.mark.parametrize("device, wrap", [("neuron", lambda f: f), ("neuron", compiled), ("cpu", on_cpu_tensors)])
def test_a_checkpoint_repeats_its_dropout(device, wrap):
    x = torch.ones(256, device=device, requires_grad=True)
    y = wrap(lambda x: checkpoint(lambda x: functional.dropout(x) * x, x, use_reentrant=False))(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 64 < y.count_nonzero() < 192


@pytest.mark.parametrize("device", ["cpu", "neuron"])
def test_only_the_chosen_branch_runs(device):
    def function(x, index):
        y = torch.cond(x.sum() > 0, lambda x, i: x[i] * 2, lambda x, i: x[:1].sin(), (x, index))
        return torch.while_loop(lambda n: n.sum() < 20, lambda n: (n * 2,), (y.detach().abs(),))[0] * y

    fast = on_cpu_tensors(function)
    for x, index in [(torch.tensor([1.0, 2]), torch.tensor([1])), (torch.tensor([-1.0, -2]), torch.tensor([9]))]:
        expected = function(x.requires_grad_(), index)
        got = fast(x.to(device), index.to(device))
        gradients = [torch.autograd.grad(each, x) for each in (got, expected)]
        torch.testing.assert_close((got.cpu(), gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)


def test_a_compiled_graph_is_one_neff_that_updates_and_aliases_its_arguments(on_the_chip):
    def function(x, y, index):
        x[1:] += (y @ y.T)[0, 0] + torch.tensor([1.0, 2], device=x.device)
        z = x[index] * y.sum()
        return x[1:].T, z, z[0], y

    fast = compiled(function, dynamic=False)
    for start in (0, 0, 1, 1, 2):
        results = []
        for device, call in {"cpu": function, "neuron": fast}.items():
            whole = torch.arange(12.0).view(6, 2).to(device)
            x = whole[start : start + 3]
            y = whole[:3] if start == 2 else x * 2
            torch.neuron.synchronize()
            on_the_chip.clear()
            view, z, row, same = call(x, y, torch.tensor([2, 0], device=device))
            assert same is y and len(on_the_chip) == (device == "neuron")
            results.append([view.add_(1), row.mul_(2), z, whole])
        torch.testing.assert_close(*results, check_device=False)
    before = x.clone()
    with pytest.raises(IndexError, match=f"{__file__}:{function.__code__.co_firstlineno + 2}"):
        fast(x, x * 2, torch.tensor([3, 0], device="neuron"))
    assert torch.equal(x, before)


@pytest.mark.parametrize("wrap", [compiled, on_cpu_tensors], ids=["neuron", "cpu"])
def test_complex_numbers_and_linear_algebra_compile(wrap):
    def function(x):
        turned = torch.view_as_complex(x) * torch.polar(x[..., 0], x[..., 1]).conj()
        return torch.fft.fft(turned), torch.linalg.solve(x[..., 0], turned.real), turned.abs().copysign(x[..., 0])

    x = torch.randn(4, 4, 2, requires_grad=True)
    got = with_gradients(wrap(function), [on_device(x) if wrap is compiled else x], {})
    assert_agree(got, with_gradients(function, [x], {}))


def test_a_compiled_graph_may_give_an_argument_another_storage():
    @torch.compile(backend="neuron")
    def step(weight, gradient):
        weight.data = weight.data - gradient

    weight, gradient = torch.zeros(2, device="neuron"), torch.ones(2, device="neuron")
    for _ in range(3):
        step(weight, gradient)
    assert weight.tolist() == [-3, -3]


def test_each_upload_in_a_compiled_graph_is_a_tensor_of_its_own():
    def function(x):
        first, second = x.to("neuron"), x.to("neuron")
        return first.add_(1) * second

    assert compiled(function)(torch.ones(2)).tolist() == [2, 2]


def test_autograd_sees_an_update_through_a_compiled_graphs_view():
    fast = compiled(lambda x: (x[1:], x * 2))
    x, weight = torch.ones(2, device="neuron"), torch.ones(2, device="neuron", requires_grad=True)
    for _ in range(2):
        loss = (x * weight).sum()
        fast(x)[0].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    "bounded",
    [
        lambda x: x.byte().clamp(0, 256),
        lambda x: x.byte().clamp(-1, 5),
        lambda x: x.byte().clamp_max(5) + x.byte().clamp_max(-1),
        lambda x: x.int().clamp_max(2**40),
        lambda x: torch.nn.functional.hardtanh(x.char(), -200, 200),
    ],
)
def test_a_bound_beyond_the_type_is_ignored_wrapped_or_refused_as_on_the_cpu(bounded):
    def outcome(function, device):
        try:
            return function(torch.tensor([1, 9], device=device)).tolist()
        except RuntimeError:
            return "refused"

    assert outcome(bounded, "neuron") == outcome(on_cpu_tensors(bounded), "cpu") == outcome(bounded, "cpu")


def test_a_compiled_graph_draws_new_numbers_each_time():
    fast = compiled(lambda x: torch.rand_like(x) + x)
    x = torch.zeros(8, device="neuron")
    runs = [(torch.manual_seed(1), fast(x).tolist(), fast(x).tolist())[1:] for _ in range(2)]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, on_the_chip):
    """With a static cache, transformers calls `torch.compile` itself."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    prompt, settings = torch.randint(3, 131, (2, 5)), {"min_new_tokens": 8, "max_new_tokens": 8}
    expected = model.generate(prompt, **settings)
    got = model.to("neuron").generate(prompt.to("neuron"), cache_implementation=cache, **settings)
    assert torch.equal(got.cpu(), expected) and len(expected.unique()) > 10


def test_whisper_transcribes():
    sizes = {"d_model": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 15, "vocab_size": 64}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(**sizes, **tokens, num_mel_bins=8, init_std=0.5, begin_suppress_tokens=[2])
    model, sound = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 8, 30)
    expected = model.generate(sound, max_new_tokens=5)
    assert torch.equal(model.to("neuron").generate(sound.to("neuron"), max_new_tokens=5).cpu(), expected)


@pytest.mark.parametrize("device, wrap", [("neuron", lambda f: f), ("cpu", on_cpu_tensors)], ids=["eager", "compiled"])
def test_a_mixture_of_experts_trains(device, wrap):
    def run(model, call):
        tokens = torch.arange(3, 10, device=model.device)[None]
        return with_gradients(lambda *_: call(tokens, use_cache=False).logits, list(model.parameters()), {})

    config = transformers.MixtralConfig(**SMALL | {"num_hidden_layers": 1}, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config)
    ours = copy.deepcopy(model).to(device)
    assert_agree(run(ours, wrap(ours)), run(model, model))


@pytest.mark.parametrize("device", ["neuron", "cpu"])
def test_an_error_inside_a_library_names_the_users_line(device):
    model = transformers.LlamaModel(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 0})).to(device)
    for call in [model, on_cpu_tensors(model)][device == "cpu" :]:
        with pytest.raises(IndexError, match=rf"from {__file__}:{sys._getframe().f_lineno + 1}\b"), torch.no_grad():
            call(torch.tensor([[131]], device=device), use_cache=False)


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    stepper, before = torch.optim.SGD(model.parameters(), 1), weight.detach().clone()
    nn.DataParallel(model.to("neuron"))(torch.tensor([1], device="neuron")).sum().backward()
    stepper.step()
    assert model.cpu()[0].weight is model[1].weight is weight
    torch.testing.assert_close(weight, before - weight.grad)


def test_the_vendors_back_end_leaves_results_on_the_device():
    x = torch.ones(3, requires_grad=True)
    y = compiled(lambda x: x * 2)(x)
    y.sum().backward()
    assert y.is_neuron and x.grad.tolist() == [2] * 3


def test_a_graph_finds_a_kernel_of_which_only_a_launch_is_kept(on_the_chip):
    from torch_neuronx import nki_op

    def double(x):
        y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(y, nl.multiply(nl.load(x), 2.0))
        return y

    launch = nki.jit(double)[1]

    @nki_op("tests::launched", mutates_args={})
    def launched(x: torch.Tensor) -> torch.Tensor:
        return launch(x)

    x = torch.randn(3, 4)
    assert torch.equal(compiled(lambda x: launched(x + 1))(on_device(x)).cpu(), 2 * (x + 1))


def test_kernels_take_the_devices_tensors(on_the_chip):
    from nki_in_frameworks import scaled_product
    from torch_neuronx import nki_op, wrap_nki

    @nki.jit
    def double(x):
        nl.store(x, nl.multiply(nl.load(x), 2.0))

    @nki_op("tests::product", mutates_args={})
    def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return wrap_nki(scaled_product)(x, y, 0.5)

    @nki_op("tests::double", mutates_args={"x"})
    def double_in_place(x: torch.Tensor) -> None:
        double(x)

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def gradients(context, gradient):
        x, y = context.saved_tensors
        return product(y.T.contiguous(), gradient.T.contiguous()), x @ gradient / 2

    def function(x, y, total):
        before = total + 1
        double_in_place(total[1:])
        return product(x.tanh(), y) + before.sum()

    product.register_autograd(gradients, setup_context=save)
    x, y = (torch.randn(6, size, requires_grad=True) for size in (3, 4))
    expected = with_gradients(lambda x, y: x.tanh().T @ y / 2 + 12, [x, y], {})
    for call in (function, compiled(function)):
        total = torch.zeros(3, 2, device="neuron") + 1
        on_the_chip.clear()
        assert_agree(with_gradients(call, [on_device(x), on_device(y), total], {}), expected)
        assert total[:, 0].tolist() == [1, 2, 2]
    assert {"torch_forward", "torch_backward"} <= {report["program"]["name"] for report in on_the_chip}
    result = scaled_product(on_device(x), on_device(y), 1.0)
    assert result.is_neuron
    with pytest.raises(RuntimeError, match="has no gradient"):
        result.sum().backward()


def test_a_kernels_results_share_no_bytes():
    @nki.jit
    def twice(x):
        y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(y, nl.load(x))
        return y, y

    first, second = twice(torch.ones(2, 1, device="neuron"))
    first[0] = 3
    assert (first.tolist(), second.tolist()) == ([[3], [1]], [[1], [1]])


def test_an_older_pytorch_gets_no_device(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    script = "import torch; torch.__version__ = '2.12.1'; import torch_neuronx; assert not hasattr(torch, 'neuron')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_part_that_a_later_pytorch_has_moved_is_a_warning(monkeypatch):
    from torch_neuronx._registration import surviving_a_later_release

    with pytest.raises(AttributeError), surviving_a_later_release():
        torch.moved()
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    [requirement] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["torch"]
    with pytest.warns(UserWarning, match=f"PyTorch 3.0.0.*moved.*'{requirement}'"), surviving_a_later_release():
        torch.moved()


def test_a_program_for_the_cpu_is_left_alone():
    script = """
import os, sys, torch
x = torch.ones(3, requires_grad=True)
stepper = torch.optim.Adam([x])
for [batch] in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(2, 3)), pin_memory=True):
    torch.utils.checkpoint.checkpoint(torch.nn.functional.dropout, x * batch, use_reentrant=False).sum().backward()
    stepper.step()
assert torch.nn.DataParallel(torch.nn.Linear(3, 1))(x).is_cpu
generator = torch.Generator()
torch.compile(lambda: (torch.manual_seed(0), torch.rand(2, generator=generator)), backend="eager")()
if not os.fork():
    x.sum().backward()
    os._exit(0)
assert os.wait()[1] == 0 and torch.Generator is torch._C.Generator
assert torch.neuron.is_available() and "opentrn" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

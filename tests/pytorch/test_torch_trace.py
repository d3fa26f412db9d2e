"""`torch_neuronx.trace` and its companions, against PyTorch on the CPU."""

import io
import re
import subprocess
import sys

import numpy as np
import opentrn as package
import pytest
from harness import CORPUS, opentrn

torch = pytest.importorskip("torch")
torch_neuronx = pytest.importorskip("torch_neuronx")
nn = torch.nn
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.jit.load(file)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(36, 2)
    ).eval()


@pytest.mark.parametrize("inline", [True, False])
def test_a_saved_module_runs_in_another_process_and_under_the_command(tmp_path, inline):
    model = network()
    traced = torch_neuronx.trace(
        model, torch.randn(2, 3, 5, 5), inline_weights_to_neff=inline, compiler_workdir=tmp_path
    )
    x = torch.randn(2, 3, 5, 5)
    expected = model(x)
    model[0].weight.zero_()
    with package.reports() as reports:
        close(traced(x), expected)
    assert len(reports) == 1 and (tmp_path / "graph.neff").exists()
    traced.save(tmp_path / "model.pt")
    np.save(tmp_path / "input0.npy", x.numpy())
    opentrn("run", tmp_path / "model.pt", "-i", tmp_path / "input0.npy", "-o", tmp_path / "y.npy")
    close(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)
    if inline:
        torch.save(x, tmp_path / "x.pt")
        script = "import torch; torch.save(torch.jit.load('model.pt')(torch.load('x.pt')), 'y.pt')"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        close(torch.load(tmp_path / "y.pt"), expected)


@pytest.mark.parametrize(
    ("position", "status", "message"),
    [(14, 3, "later opentrn"), (31, 2, "corrupted|not what"), (-1, 2, "corrupted|not what")],
)
def test_a_later_or_damaged_package_is_refused(tmp_path, position, status, message):
    traced = torch_neuronx.trace(torch.neg, torch.ones(2))
    traced.model[position] += 1
    traced.save(tmp_path / "model.pt")
    assert re.search(message, opentrn("inspect", tmp_path / "model.pt", status=status).stderr)
    with pytest.raises(RuntimeError, match=message):
        traced(torch.ones(2))


def test_nested_inputs_and_outputs():
    odd = 'a "key"\n\') + é'

    def function(x, pair, named):
        total = x + pair[0] * pair[1][0]
        return total, [named[odd] > 0, x.T], {odd: total.sum().long(), "more": (x, x[:0])}, None, 3

    def inputs():
        return torch.randn(2, 3), (torch.randn(3), [torch.randn(2, 1)]), {odd: torch.randn(4).bfloat16(), "unused": x}

    x = torch.randn(2, 3)
    traced = reloaded(torch_neuronx.trace(function, inputs()))
    close(traced(*(given := inputs())), function(*given))
    close(torch_neuronx.trace(torch.sub, (x, x))(x, 2 * x), -x)


def test_a_language_model_takes_other_masks_than_its_example():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    tokens = torch.randint(50, (2, 8))
    traced = torch_neuronx.trace(model, (tokens, torch.ones_like(tokens)))
    mask = (torch.arange(8) < torch.tensor([[3], [6]])).long()
    close(traced(tokens, mask)["logits"], model(tokens, mask).logits, rtol=1e-4, atol=1e-7)
    with pytest.raises(RuntimeError, match="index 50 is out of bounds"):
        traced(torch.full_like(tokens, 50), mask)


def test_layers_that_the_cpu_has_its_own_forms_of_and_updates_in_place():
    recurrent = nn.LSTM(4, 4)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()

    def function(x, padding):
        y = encoder(recurrent(x)[0], src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
        y[:, 1].mul_(torch.tensor(2.0))
        return y

    traced = torch_neuronx.trace(function, (torch.randn(2, 3, 4), torch.zeros(2, 3).bool()))
    inputs = torch.randn(2, 3, 4), torch.tensor([[0, 0, 0], [0, 1, 1]]).bool()
    close(traced(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


def test_states_last_from_call_to_call():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return self.total * 2, self.total.add_(x)

    model = Total()
    x = torch.arange(3.0)
    traced = reloaded(torch_neuronx.trace(model, x, input_output_aliases={model.total: 1}))
    assert torch.equal(model.total, torch.ones(3))
    for _ in range(3):
        close(traced(x), model(x))
    close(list(traced.parameters()), [model.total])


def test_replacing_weights():
    x = torch.randn(1, 3, 5, 5)
    traced = reloaded(torch_neuronx.trace(network(), x, inline_weights_to_neff=False))
    torch_neuronx.replace_weights(traced, other := network())
    with pytest.raises(package.InputError, match=r"lack '4\.bias'"):
        torch_neuronx.replace_weights(traced, {k: v for k, v in network().state_dict().items() if k != "4.bias"})
    close(traced(x), other(x))
    with pytest.warns(UserWarning, match="no weights to replace"):
        torch_neuronx.replace_weights(torch_neuronx.trace(other, x), other)


def test_other_sizes_need_dynamic_batching():
    model = network()
    x = torch.randn(7, 3, 5, 5)
    traced = torch_neuronx.trace(model, x[:2])
    for wrong, message in (
        (x, r"received \[7, 3, 5, 5\], expected \[2, 3, 5, 5\]"),
        (x[:2].half(), "received torch.float16"),
    ):
        with pytest.raises(RuntimeError, match=message):
            traced(wrong)
    close(reloaded(torch_neuronx.dynamic_batch(traced))(x), model(x))
    parallel = torch_neuronx.DataParallel(traced, [0, 1, 2])
    close(parallel(x), model(x))
    parallel.disable_dynamic_batching()
    close(parallel(x[:6]), model(x[:6]))
    with pytest.raises(RuntimeError, match="Incorrect tensor shape"):
        parallel(x)
    with pytest.raises(package.InputError, match="same size in dimension 0"):
        torch_neuronx.dynamic_batch(torch_neuronx.trace(torch.sum, x))


def test_compiler_arguments_and_random_numbers():
    x = torch.randn(16, 16)
    traced = torch_neuronx.trace(lambda x: x @ x, x, compiler_args=["--target trn1", "--auto-cast=matmult", "-O1"])
    with package.reports() as reports:
        assert 1e-3 < (traced(x) - x @ x).abs().max() < 0.2
    assert "trn1" in str(reports[0])
    with pytest.raises(package.Error, match="--no-such-flag"):
        torch_neuronx.trace(torch.neg, x, compiler_args="--no-such-flag")
    noisy = torch_neuronx.trace(torch.rand_like, x)
    assert not torch.equal(noisy(x), noisy(x))


def test_a_kernel_is_part_of_the_neff():
    import nki
    import nki.language as nl

    @nki.jit
    def double(x):
        y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(y, nl.multiply(nl.load(x), 2))
        return y

    traced = torch_neuronx.trace(lambda x: double(x + 1) - 3, torch.zeros(4, 5))
    x = torch.randn(4, 5)
    close(traced(x), 2 * x - 1)


def read_after_a_write_through_a_view(x):
    y = torch.zeros(2)
    y[:1].copy_(x[:1])
    return x * y.sum().item()


@pytest.mark.parametrize(
    "reads",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: torch.tensor(x.numpy()),
        lambda x: torch.tensor([x[0], x[2]]),
        lambda x: torch.Tensor([x[0], x[2]]),
        lambda x: x * len(x[x > 0]),
        lambda x: x * x.nonzero().abs().numel(),
        lambda x: x.tensor_split(x[1:2].long())[0],
        read_after_a_write_through_a_view,
    ],
)
def test_a_value_that_python_reads_is_a_warning(reads):
    with pytest.warns(torch.jit.TracerWarning, match=f"{re.escape(__file__)}.*keeps the example's value"):
        torch_neuronx.trace(reads, torch.arange(4.0))


def test_a_state_that_python_reads_is_a_warning():
    step = nn.Parameter(torch.ones(1))
    with pytest.warns(torch.jit.TracerWarning):
        torch_neuronx.trace(lambda x: (x * step.item(), step + 1), torch.ones(2), input_output_aliases={step: 1})


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_python_may_read_constants_and_a_buffer_may_be_expanded():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.arange(3.0).expand(2, 3))

        def forward(self, x):
            _unused = x[x.long()]
            return (x + self.rows) * len(self.rows.nonzero()) * self.rows.tolist()[0][2] + torch.as_tensor(x)

    close(torch_neuronx.trace(Model(), torch.zeros(3))(torch.ones(3)), Model()(torch.ones(3)))


def test_what_cannot_be_traced():
    x = torch.randn(4)
    with pytest.raises(package.UnsupportedError, match="nonzero"):
        torch_neuronx.trace(torch.nonzero, x)
    with pytest.raises(package.InputError, match="takes only tensors"):
        torch_neuronx.trace(torch.add, (x, 2))


def test_analyze():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(self.layer(x).relu()).nonzero()

    support = torch_neuronx.analyze(Model(), torch.randn(2, 4))
    assert (support["support_percentage"], support["supported_operators"]) == (
        "75.00%",
        {"aten::linear": 2, "aten::relu": 1},
    )
    [missing] = support["unsupported_operators"]
    assert missing["kind"] == "aten::nonzero" and __file__ in missing["call"]


def test_a_file_that_the_vendor_saved():
    path = CORPUS / "models/93f0a0359918.neff"
    if not path.exists():
        pytest.skip(f"there is no {path}")
    inputs = [
        torch.randint(1, 90, (3, 64)),
        torch.ones(3, 64, dtype=torch.int64),
        torch.zeros(3, 64, dtype=torch.int64),
    ]
    model = package.load(path)
    arrays = [x.numpy().view(spec.dtype).reshape(spec.shape) for x, spec in zip(inputs, model.inputs, strict=True)]
    expected = torch.from_numpy(model.run(arrays)["output0"]).reshape(3, 2)
    assert expected.isfinite().all() and len(expected.unique()) > 2
    loaded = torch.jit.load(path)
    for module in loaded, reloaded(loaded):
        assert torch.equal(module(*inputs)[0], expected)
    assert torch.equal(torch_neuronx.dynamic_batch(loaded)(*(x[:2] for x in inputs))[0], expected[:2])

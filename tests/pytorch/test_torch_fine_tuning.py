"""What fine-tuning a model from Hugging Face takes, and the example that does it."""

import os
import runpy
import subprocess
import sys
import warnings

import pytest
from harness import EXAMPLES

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

import safetensors.torch  # noqa: E402
import tokenizers  # noqa: E402

EXAMPLE = EXAMPLES / "torch_fine_tune.py"


def test_the_example_on_two_ranks(tmp_path):
    """It compares its losses and tokens with those of one process on the CPU."""
    words = sorted({"<pad>", *" ".join(runpy.run_path(EXAMPLE)["TEXTS"]).split()})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(tmp_path)
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), num_hidden_layers=2, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    settings = os.environ | {"OPENTRN_THREADS": "1"}
    command = [*launch, "--nproc-per-node", "2", EXAMPLE, tmp_path]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "not portable" not in done.stderr and "opentrn:" not in done.stderr, done.stderr
    output = done.stdout
    assert "fell back to the CPU: []" in output
    assert "layers.* (2 x LlamaDecoderLayer)" in output
    assert output.count("best: group=") == 2
    assert "the same tokens as on the CPU" in output


@pytest.mark.parametrize("device", ["neuron", "neuron:1", torch.device("neuron")])
def test_safetensors_loads_onto_the_device(device, tmp_path):
    tensors = {"a": torch.randn(3, 5), "b": torch.arange(4).bfloat16()}
    path = tmp_path / "tensors.safetensors"
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    with pytest.warns(match="may fail on a chip"), safetensors.safe_open(path, "pt", device=device) as file:
        assert file.metadata() == {"format": "pt"} and file.get_slice("a").get_shape() == [3, 5]
        loaded = [*safetensors.torch.load_file(path, device).values(), file.get_tensor("b"), file.get_slice("a")[1:]]
    assert {tensor.device.type for tensor in loaded} == {"neuron"}
    expected = [tensors["a"], tensors["b"], tensors["b"], tensors["a"][1:]]
    torch.testing.assert_close([tensor.cpu() for tensor in loaded], expected, rtol=0, atol=0)
    on_cpu = safetensors.safe_open(path, "pt")
    assert isinstance(on_cpu, safetensors.safe_open) and on_cpu.get_tensor("a").is_cpu


def test_safetensors_may_be_imported_before_pytorch(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "a")
    script = "from safetensors import safe_open; import torch; print(safe_open('a', 'pt', 'neuron').get_tensor('a'))"
    assert "neuron:0" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_the_gradient_scalers_own_float64_gets_no_warning(monkeypatch):
    from opentrn._torch.device import operation

    monkeypatch.setattr(operation, "warn_of_doubles", lambda: warnings.warn("float64", stacklevel=1))
    weight = torch.ones(3, device="neuron", requires_grad=True)
    scaler = torch.amp.GradScaler("neuron")
    scaler.scale(weight.sum()).backward()
    with warnings.catch_warnings(action="error"):
        scaler.unscale_(torch.optim.SGD([weight]))
    assert weight.grad.tolist() == [1] * 3
    with pytest.warns(UserWarning, match="float64"):
        torch.ones(3, 1, 7, device="neuron").double().reciprocal()


@pytest.mark.parametrize("settings", [{}, {"fused": True}])
def test_adam_updates_each_parameter_in_one_pass_of_a_shared_neff(settings, on_the_chip):
    parameters = [torch.nn.Parameter(torch.ones(512, 512).to("neuron")) for _ in range(4)]
    for parameter in parameters:
        parameter.grad = torch.ones(512, 512).to("neuron")
    optimizer = torch.optim.AdamW(parameters, lr=0.5, weight_decay=0, **settings)
    for _ in range(2):
        on_the_chip.clear()
        optimizer.step()
        torch.neuron.synchronize()
    assert len(on_the_chip) == len(parameters)
    assert len({report["program"]["digest"] for report in on_the_chip}) <= 3
    torch.testing.assert_close(parameters[2].detach().cpu(), torch.zeros(512, 512))

"""Small versions of the models in `benchmarks/models.py`, with random weights, against eager PyTorch."""

import sys

import opentrn
import pytest
from harness import EXAMPLES

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
sys.path.insert(0, str(EXAMPLES))


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("OPENTRN_CACHE", "off")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def agrees(model, **inputs):
    with opentrn.reports() as reports:
        ours = torch.compile(model.eval(), backend="opentrn", fullgraph=True)(**inputs)
    assert [report["fallbacks"] for report in reports] == [[]]
    torch.testing.assert_close(ours.to_tuple(), model(**inputs).to_tuple(), rtol=1e-4, atol=1e-4)


def test_gpt2_generates_with_a_kv_cache():
    from torch_generate import TOKENS, generate, move_to_chip

    # Weights of the usual size would repeat one token, whatever the cache held.
    sizes = {"vocab_size": 131, "n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 3, "initializer_range": 0.5}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    prompt = {"input_ids": torch.randint(1, 131, (1, 5)), "attention_mask": torch.ones(1, 5, dtype=torch.int64)}
    expected = generate(model, prompt)
    move_to_chip(model)
    with opentrn.reports() as reports:
        assert generate(model, prompt) == expected and len(set(expected)) > TOKENS // 2
    assert len(reports) == TOKENS and len({report["program"]["digest"] for report in reports}) == 2


def test_bert_on_a_padded_batch():
    sizes = {"vocab_size": 131, "hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 40}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=2, initializer_range=0.3))
    mask = (torch.arange(9) < torch.tensor([[9], [4], [1]])).long()
    agrees(model, input_ids=torch.randint(131, (3, 9)), attention_mask=mask)


def test_resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic", "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    # One pass in training mode gives the normalisations statistics other than 0 and 1.
    model(torch.randn(4, 3, 33, 33) * 3 + 1)
    agrees(model, pixel_values=torch.randn(2, 3, 33, 33))

"""Profiles a language model, replaces its attention with tuned kernels, fine-tunes it and generates from it.

    opentrn exec -- python examples/torch_fine_tune.py [MODEL]
    opentrn exec -- torchrun --nproc-per-node 2 examples/torch_fine_tune.py [MODEL]

MODEL is a Llama on Hugging Face or in a folder. Losses and tokens are compared with the unchanged model's on the CPU.
"""

import copy
import functools
import sys
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl
import opentrn
import torch
import torch.distributed as dist
import torch_neuronx
import transformers
from torch import Tensor

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A NEFF is the file that a Trainium chip runs, and a compiler makes it from a graph.",
    "NKI is the language in which kernels are written.",
    "SBUF is the memory on the chip, and HBM is the memory beside it.",
    "The Tensor Engine computes matmuls.",
]
STEPS = 4
TOKENS = 8

# The kernels take a batch of up to 128 tokens as one sequence, [tokens, heads, features], `group` heads at a time.


def matmuls(x: Any, y: Any) -> Any:
    """`x.T @ y` for each head."""
    result = nl.ndarray((x.shape[2], *y.shape[1:]), nl.float32, nl.psum)
    for head in range(x.shape[1]):
        nisa.nc_matmul(result[:, head], x[:, head], y[:, head], accumulate=False)
    return nl.copy(result)


def transposed(x: Any) -> Any:
    result = nl.ndarray(x.shape[::-1], nl.float32, nl.psum)
    for head in range(x.shape[1]):
        nisa.nc_transpose(result[:, head], x[:, head])
    return nl.copy(result)


@nki.jit
def attention(q: Any, k: Any, v: Any, mask: Any, group: int = 1) -> Any:
    out = nl.ndarray(q.shape, q.dtype, nl.shared_hbm)
    weights = nl.ndarray((*q.shape[:2], k.shape[0]), q.dtype, nl.shared_hbm)
    bias = nl.load(mask).expand_dim(1)
    for start in range(0, q.shape[1], group):
        heads = slice(start, min(start + group, q.shape[1]))
        queries, keys, values = (nl.load(x[:, heads]) for x in (q, k, v))
        scores = matmuls(transposed(queries), transposed(keys))
        p = nl.softmax(nl.add(scores, bias.broadcast(1, scores.shape[1])), axis=2)
        nl.store(weights[:, heads], p)
        nl.store(out[:, heads], matmuls(transposed(p), values))
    return out, weights


@nki.jit
def gradients(q: Any, k: Any, v: Any, weights: Any, d_out: Any, group: int = 1) -> Any:
    d_q, d_k, d_v = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for x in (q, k, v))
    for start in range(0, q.shape[1], group):
        heads = slice(start, min(start + group, q.shape[1]))
        queries, keys, values, p, gradient = (nl.load(x[:, heads]) for x in (q, k, v, weights, d_out))
        d_p = matmuls(transposed(gradient), transposed(values))
        mean = nl.sum(nl.multiply(p, d_p), axis=2, keepdims=True).broadcast(2, p.shape[2])
        d_scores = nl.multiply(p, nl.subtract(d_p, mean))
        nl.store(d_q[:, heads], matmuls(transposed(d_scores), keys))
        nl.store(d_k[:, heads], matmuls(d_scores, queries))
        nl.store(d_v[:, heads], matmuls(p, gradient))
    return d_q, d_k, d_v


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    weights = (torch.einsum("ihf,jhf->ihj", q, k) + mask[:, None]).softmax(2)
    return torch.einsum("ihj,jhf->ihf", weights, v), weights


def as_one_sequence(**settings: Any) -> Tensor:
    """The mask of a batch, in which no token sees another text's."""
    mask = transformers.masking_utils.eager_mask(**settings).transpose(1, 2)
    is_own = torch.eye(len(mask), dtype=torch.bool, device=mask.device)[:, None, :, None]
    return mask.where(is_own, torch.finfo(mask.dtype).min).flatten(2).flatten(0, 1)


def use_kernels(model: Any, tokens: int) -> None:
    """Tunes both kernels for this size against PyTorch's results, and makes them the model's attention."""
    heads = model.config.num_attention_heads
    q, k, v, d_out = torch.randn(4, tokens, heads, model.config.head_dim) / 2
    mask = torch.randn(tokens, tokens)
    out, pull_back, weights = torch.func.vjp(functools.partial(plain_attention, mask=mask), q, k, v, has_aux=True)
    space = {"group": range(1, 6)}
    forward = opentrn.autotune(attention, space, (q, k, v, mask), expected=(out, weights))
    backward = opentrn.autotune(gradients, space, (q, k, v, weights, d_out), expected=pull_back(d_out))
    show(forward, backward)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            out, weights = forward(q, k, v, mask)
            context.save_for_backward(q, k, v, weights)
            return out

        @staticmethod
        def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
            return *backward(*context.saved_tensors, d_out), None

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: float, **__: Any) -> tuple[Tensor, None]:
        k, v = (x.transpose(1, 2).flatten(0, 1).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        out = Attention.apply(q.transpose(1, 2).flatten(0, 1) * scaling, k, v, mask)
        return out.unflatten(0, (len(q), -1)), None

    transformers.AttentionInterface.register("nki", attend)
    transformers.AttentionMaskInterface.register("nki", as_one_sequence)
    model.set_attn_implementation("nki")


def profile(model: Any, batch: dict[str, Any]) -> opentrn.Breakdown:
    with opentrn.profile() as breakdown:
        model(**batch).loss.backward()
    model.zero_grad()
    return breakdown


def fine_tune(model: Any, batch: dict[str, Any]) -> Tensor:
    """Gives each step's loss."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for _ in range(STEPS):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def show(*things: object) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(*things, sep="\n\n", end="\n\n")


def main(name: str = NAME) -> None:
    if dist.is_torchelastic_launched():
        dist.init_process_group("neuron")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    on_cpu = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, parameter in on_cpu.named_parameters():
        parameter.requires_grad_("self_attn" in path)
    model = copy.deepcopy(on_cpu).to("neuron")

    whole = dict(tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt"))
    whole["labels"] = whole["input_ids"].masked_fill(whole["attention_mask"] == 0, -100)
    batch = {key: tensor[rank::ranks].to("neuron") for key, tensor in whole.items()}
    # So that the mean of the ranks' losses is the mean over all tokens.
    batch["num_items_in_batch"] = whole["attention_mask"][:, 1:].sum().item() / ranks

    before = profile(model, batch)
    show(before)
    use_kernels(model, batch["input_ids"].numel())
    show(profile(model, batch).diff(before))

    losses = fine_tune(torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model, batch)
    if dist.is_initialized():
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        dist.destroy_process_group()
    if rank == 0:
        expected = fine_tune(on_cpu, whole)
        print(f"losses: {losses.cpu().numpy()}\non the CPU: {expected.numpy()}")
        torch.testing.assert_close(losses.cpu(), expected, rtol=1e-3, atol=1e-3)
        prompt = tokenizer("A NEFF is", return_tensors="pt")
        tokens = on_cpu.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0].tolist()
        assert model.generate(**prompt.to("neuron"), max_new_tokens=TOKENS, do_sample=False)[0].tolist() == tokens
        print(f"the same tokens as on the CPU: {tokenizer.decode(tokens)!r}")
        print(f"operations that fell back to the CPU: {torch_neuronx.get_fallback_ops()}")


if __name__ == "__main__":
    main(*sys.argv[1:])

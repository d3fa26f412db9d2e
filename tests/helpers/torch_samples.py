"""Compares a call on the neuron device with the same call on the CPU, forward and backward."""

import torch
from torch.utils import _pytree as pytree

# Relative and absolute. That of bf16 is PyTorch's own, and that of fp32 allows for the Scalar Engine's tables.
TOLERANCES = {torch.bfloat16: (1.6e-2, 1e-2), torch.float16: (2e-3, 2e-3)}
FP32 = (1e-4, 1e-4)


def on_device(value):
    """A tensor keeps its strides and the rest of its storage."""
    if isinstance(value, torch.Tensor):
        whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to("neuron")
        moved = whole.as_strided(value.shape, value.stride(), value.storage_offset())
        return (moved.conj() if value.is_conj() else moved).detach().requires_grad_(value.requires_grad)
    return "neuron" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def in_fp32(value):
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return value.detach().float().requires_grad_(value.requires_grad)
    return torch.float32 if value is torch.bfloat16 else value


def converted(change, values):
    """Arguments that are one tensor stay one."""
    done = {}

    def once(value):
        if id(value) not in done:
            done[id(value)] = change(value)
        return done[id(value)]

    return pytree.tree_map(once, values, is_leaf=lambda value: isinstance(value, torch.Size))


def with_gradients(function, arguments, named):
    """The results, then the gradients of a weighted sum of them, all on the CPU."""
    results = pytree.tree_leaves(function(*arguments, **named))
    roots = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    leaves = [each for each in pytree.tree_leaves([arguments, named]) if getattr(each, "requires_grad", False)]
    if roots and leaves:
        weights = [
            torch.arange(root.numel(), device="cpu").cos().bfloat16().reshape(root.shape).to(root) for root in roots
        ]
        gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
        results += [torch.zeros_like(x) if each is None else each for x, each in zip(leaves, gradients, strict=True)]
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def assert_agree(got, expected, precise=lambda: None, compares_values=True):
    """In bf16 the CPU rounds on the way too, so an element may instead be close to what `precise` gives in fp32."""
    assert len(got) == len(expected), f"{len(got)} results, not {len(expected)}"
    is_narrow = [each.dtype for each in expected if getattr(each, "dtype", None) in TOLERANCES]
    relative, absolute = TOLERANCES[is_narrow[0]] if is_narrow else FP32
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or not compares_values or ours != ours, f"result {position} is {ours}, not {theirs}"
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (
            f"result {position} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        )
        if not compares_values or not ours.numel():
            continue
        if theirs.is_floating_point() or theirs.is_complex():
            wide = torch.complex128 if theirs.is_complex() else torch.float64
            ours = ours.to(wide)
            # A sum's error goes by its terms, which are about as large as a typical result.
            slack = absolute * max(theirs.to(wide).abs().nan_to_num(0, 0, 0).median().item(), 1)
            close = torch.isclose(ours, theirs.to(wide), relative, slack, equal_nan=True)
            if not close.all() and is_narrow and (better := precise()):
                close |= torch.isclose(ours, better[position].to(wide), relative, slack, equal_nan=True)
        else:
            close = ours == theirs
        assert close.all(), (
            f"result {position}: {(~close).sum()} of {close.numel()} differ, such as {ours[~close][0].item():.6g} "
            f"for {theirs[~close][0].item():.6g}"
        )

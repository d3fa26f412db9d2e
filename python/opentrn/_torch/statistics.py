"""Order statistics, distances and sampling, which PyTorch does not decompose."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .rules import overloads

aten = torch.ops.aten

# As for `searchsorted`, which this would otherwise call.
_MOST_MEMBERS_TO_COMPARE = 1024


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Equal bounds stand for those of the data."""
    if bins < 1 or low > high:
        raise RuntimeError("torch.histc: bins must be > 0, and max must be larger than min")
    values = x.reshape(-1).float()
    least, most = values.aminmax() if low == high and x.numel() else (values.new_full((), each) for each in (low, high))
    margin = (least == most).float()
    places = ((values - (least - margin)) * bins / (most - least + 2 * margin)).floor().clamp_max(bins - 1)
    places = places.masked_fill((values < least) | (values > most), -1)
    return (places == torch.arange(bins, device=x.device)[:, None]).sum(1).to(x.dtype)


def _ranked(x: Tensor, rank: Tensor | int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    parts = x.sort(stable=True, dim=dim)
    values, positions = (
        each.narrow(dim, rank, 1) if isinstance(rank, int) else each.gather(dim, rank) for each in parts
    )
    return (values, positions) if keepdim else (values.squeeze(dim), positions.squeeze(dim))


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not 1 <= k <= (x.shape[dim] if x.ndim else 1):
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    return _ranked(x, k - 1, dim, keepdim)


def _median(skips_nan: bool) -> Callable[..., Any]:
    """NaN sorts last. Where it counts, the first of them is the result."""

    def decompose(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return decompose(x.reshape(-1), 0)[0] if x.numel() else x.new_full((), math.nan)
        numbers = (x == x).sum(dim, keepdim=True)
        rank = (numbers - 1).clamp_min(0) // 2
        size = x.shape[dim] if x.ndim else 1
        return _ranked(x, rank if skips_nan else torch.where(numbers < size, numbers, rank), dim, keepdim)

    return decompose


def _running(is_better: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """Each round looks twice as far back. Of equal elements the last is chosen, and NaN beats everything."""

    def decompose(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        values = torch.atleast_1d(x).movedim(dim, -1)
        size = values.shape[-1]
        positions = torch.arange(size, device=x.device).expand(values.shape)
        for reach in (1 << n for n in range(max(size - 1, 0).bit_length())):
            earlier, places = (torch.cat([each[..., :reach], each[..., :-reach]], -1) for each in (values, positions))
            stays = is_better(values, earlier) | (values != values)
            values = torch.where(stays, values, earlier)
            positions = torch.where(stays, positions, places)
        return values.movedim(-1, dim).reshape(x.shape).clone(), positions.movedim(-1, dim).reshape(x.shape).clone()

    return decompose


def _running_logsumexp(x: Tensor, dim: int) -> Tensor:
    values = torch.atleast_1d(x).to(torch.promote_types(x.dtype, torch.float32)).movedim(dim, -1)
    for reach in (1 << n for n in range(max(values.shape[-1] - 1, 0).bit_length())):
        values = torch.cat([values[..., :reach], values[..., reach:].logaddexp(values[..., :-reach])], -1)
    return values.movedim(-1, dim).reshape(x.shape).to(x.dtype, copy=True)


def _distances(x: Tensor, y: Tensor, p: float, _mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, dim=-1)


def _distances_gradient(gradient: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    steps = x.unsqueeze(-2) - y.unsqueeze(-3)
    distances = distances.unsqueeze(-1)
    shares = steps.abs() == distances if p == math.inf else (steps.abs() / distances) ** (p - 1) * (p != 0)
    return (steps.sign() * shares * gradient.unsqueeze(-1)).masked_fill(steps == 0, 0).sum(-2)


def _is_in(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """PyTorch's decomposition sorts unless there are very few members, and a chip sorts slowly."""
    members = members.reshape(-1)
    if len(members) <= _MOST_MEMBERS_TO_COMPARE:
        found = (x.unsqueeze(-1) == members).any(-1)
    else:
        members = members.sort().values
        found = aten._unsafe_index(members, [torch.searchsorted(members, x).clamp_max(len(members) - 1)]) == x
    return ~found if invert else found


def _search_for_number(edges: Tensor, number: float, **named: Any) -> Tensor:
    return torch.searchsorted(edges, edges.new_full((), number, dtype=torch.result_type(edges, number)), **named)


def _permutation(n: int, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    """Two stable sorts make keys of 48 bits, among which ties are too rare to bias it."""
    first, second = (torch.rand(n, dtype=torch.float32, device=device).argsort(stable=True) for _ in range(2))
    return first[second].to(dtype or torch.int64)


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    """Without replacement, the winners of a race of exponential clocks."""
    if generator is not None:
        return NotImplemented
    if weights.ndim not in (1, 2) or count < 1 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(f"cannot draw {count} samples from weights of shape {list(weights.shape)}")
    weights = weights.float()
    is_sound = ((weights >= 0) & (weights < math.inf)).all() & (weights.amax(-1) > 0).all()
    aten._assert_async.msg(is_sound, "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0")
    if replacement and count > 1:
        ends = weights.cumsum(-1)
        draws = 1 - torch.rand(*weights.shape[:-1], count, dtype=torch.float32, device=weights.device)
        return torch.searchsorted(ends, draws * ends[..., -1:])
    # Half a step keeps the logarithm from both 0 and infinity.
    speeds = weights / -(-(torch.rand_like(weights) * (1 - 2**-23) + 2**-25)).log1p()
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


DECOMPOSITIONS = {
    op: decompose
    for names, decompose in {
        "histc": _histogram,
        "kthvalue": _kth,
        "median.default,dim": _median(skips_nan=False),
        "nanmedian.default,dim": _median(skips_nan=True),
        "cummax": _running(torch.ge),
        "cummin": _running(torch.le),
        "_logcumsumexp": _running_logsumexp,
        "_cdist_forward": _distances,
        "_cdist_backward": _distances_gradient,
        "isin.Tensor_Tensor": _is_in,
        "searchsorted.Scalar": _search_for_number,
        "randperm": _permutation,
        "multinomial": _multinomial,
    }.items()
    for op in overloads(names)
}

"""Resizing, padding and adaptive pooling that PyTorch does not decompose, one dimension at a time.

Resizing is linear and separable. What it does to the identity is therefore its matrix, whose transpose is its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .rules import overloads, widened

aten = torch.ops.aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _through(x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Each of the last dimensions goes from a matrix's rows to its columns."""
    y = widened(x)
    for dimension, matrix in enumerate(matrices, -len(matrices)):
        y = (y.movedim(dimension, -1) @ matrix).movedim(-1, dimension)
    return y.to(x.dtype).contiguous()


def _gradient(gradient: Tensor, sizes: Sequence[int], forward: Callable[[Tensor, int], Tensor]) -> Tensor:
    """`forward` applies the operation along one of the dimensions that had these sizes."""
    matrices = []
    for n, size in enumerate(sizes):
        identity = torch.eye(size, dtype=torch.promote_types(gradient.dtype, torch.float32), device=gradient.device)
        lines = identity.reshape(size, 1, *(size if each == n else 1 for each in range(len(sizes))))
        matrices.append(forward(lines, n).reshape(size, -1).T)
    return _through(gradient, matrices)


def _resizing_gradient(resize: Any) -> Callable[..., Tensor]:
    names = [argument.name for argument in resize._schema.arguments[2:]]

    def decompose(gradient: Tensor, new: list[int], old: list[int], *settings: Any, **named: Any) -> Tensor:
        named.update(zip(names, settings, strict=False))
        scales = [name for name in names if name.startswith("scales")]

        def forward(lines: Tensor, n: int) -> Tensor:
            own = {name: value for name, value in named.items() if name not in scales or name == scales[n]}
            return resize(lines, [size if each == n else 1 for each, size in enumerate(new)], **own)

        return _gradient(gradient, old[2:], forward)

    return decompose


def _replication_gradient(gradient: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    matrices = []
    for dimension in range(-len(padding) // 2, 0):
        size = x.shape[dimension]
        sources = (torch.arange(gradient.shape[dimension], device=x.device) - padding[-2 * dimension - 2]).clamp(
            0, size - 1
        )
        matrices.append(widened((sources[:, None] == torch.arange(size, device=x.device)).to(gradient.dtype)))
    return _through(gradient, matrices)


def _cubic(distance: Tensor) -> Tensor:
    """Keys's kernel with a = -1/2, as Pillow has it."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _antialiased(weigh: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def matrix(x: Tensor, old: int, new: int, align_corners: bool, factor: float | None) -> Tensor:
        step = (old - 1) / max(new - 1, 1) * (new > 1) if align_corners else 1 / factor if factor else old / new
        centres, places = (widened(x.new_empty(0)).new_ones(size).cumsum(0) - 0.5 for size in (new, old))
        weights = weigh((places[:, None] - centres * step).abs() / max(step, 1))
        return weights / weights.sum(0)

    def decompose(
        x: Tensor, size: list[int], align_corners: bool, scales_h: float | None = None, scales_w: float | None = None
    ) -> Tensor:
        sides = zip(x.shape[2:], size, (scales_h, scales_w), strict=True)
        matrices = [matrix(x, old, new, align_corners, factor) for old, new, factor in sides]
        if x.is_floating_point():
            return _through(x, matrices)
        return _through(x.float(), matrices).round().clamp(0, 255).to(x.dtype)

    return decompose


def _adaptive_largest(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """The innermost dimension goes first, so that of equal elements the first is chosen."""
    image = x.shape[-len(sizes) :]
    positions = torch.arange(image.numel(), device=x.device).view(image).expand(x.shape)
    for dimension in range(-1, -len(sizes) - 1, -1):
        old = x.shape[dimension]
        new = sizes[dimension]
        bins = torch.arange(new, device=x.device)[:, None]
        taps = bins * old // new + torch.arange(-(-old // new) + (old % new > 0), device=x.device)
        taps = taps.minimum(((bins + 1) * old - 1) // new)
        windows, places = (
            aten._unsafe_index(each.movedim(dimension, -1), [*[None] * (x.ndim - 1), taps]) for each in (x, positions)
        )
        x, chosen = windows.max(-1)
        x = x.movedim(-1, dimension)
        positions = places.gather(-1, chosen[..., None]).squeeze(-1).movedim(-1, dimension)
    return x.contiguous(), positions.contiguous()


def _adaptive_largest_gradient(count: int) -> Callable[..., Tensor]:
    def decompose(gradient: Tensor, x: Tensor, positions: Tensor) -> Tensor:
        total = widened(torch.zeros_like(x)).flatten(-count)
        total = total.scatter_add(-1, positions.flatten(-count), widened(gradient).flatten(-count))
        return total.view(x.shape).to(x.dtype)

    return decompose


for _name in """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""".split():
    DECOMPOSITIONS[getattr(aten, f"{_name}_backward").default] = _resizing_gradient(getattr(aten, _name).default)
for _names, _decompose in {
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward": _replication_gradient,
    "_upsample_bilinear2d_aa": _antialiased(lambda distance: (1 - distance).clamp_min(0)),
    "_upsample_bicubic2d_aa": _antialiased(_cubic),
    "adaptive_max_pool2d adaptive_max_pool3d": _adaptive_largest,
    "adaptive_max_pool2d_backward": _adaptive_largest_gradient(2),
    "adaptive_max_pool3d_backward": _adaptive_largest_gradient(3),
}.items():
    DECOMPOSITIONS.update(dict.fromkeys(overloads(_names), _decompose))

"""The fused optimisers and the gradient scaler's operations. Gathering is what fuses them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rules import overloads, widened
from . import pending


def _gradients(
    gradients: Sequence[Tensor], maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Iterator[tuple[int, Tensor]]:
    """None, in a step that overflowed."""
    if found_inf is not None and found_inf.item():
        return
    for position, stored in enumerate(gradients):
        gradient = widened(stored)
        if grad_scale is not None:
            gradient = gradient / grad_scale
            stored.copy_(gradient)
        yield position, -gradient if maximize else gradient
        pending.graph.end_update()


def _adam(is_decoupled: bool) -> Any:
    def step(
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
        peaks: Sequence[Tensor],
        steps: Sequence[Tensor],
        *,
        lr: Any,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        def update(n: int, gradient: Tensor) -> None:
            """A function, so that no temporary outlives it and has to be stored."""
            parameter = widened(parameters[n])
            if weight_decay and is_decoupled:
                parameter = parameter * (1 - lr * weight_decay)
            elif weight_decay:
                gradient = gradient.add(parameter, alpha=weight_decay)
            mean = widened(means[n]).lerp(gradient, 1 - beta1)
            square = (widened(squares[n]) * beta2).addcmul(gradient, gradient, value=1 - beta2)
            means[n].copy_(mean)
            squares[n].copy_(square)
            if amsgrad:
                square = square.maximum(peaks[n])
                peaks[n].copy_(square)
            spread = square.sqrt() / _bias_correction(beta2, steps[n]).sqrt() + eps
            parameters[n].copy_(parameter - mean / spread * (lr / _bias_correction(beta1, steps[n])))

        for n, gradient in _gradients(gradients, maximize, grad_scale, found_inf):
            update(n, gradient)

    return step


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta ** step, which in fp32 would lose half of its digits."""
    logarithm = torch.tensor(beta, dtype=torch.float64, device="cpu").log().item()
    return -(step * logarithm).expm1()


def _sgd(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    momenta: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for n, gradient in _gradients(gradients, maximize, grad_scale, found_inf):
        if weight_decay:
            gradient = gradient.add(parameters[n], alpha=weight_decay)
        if momentum:
            speed = gradient if is_first_step else (widened(momenta[n]) * momentum).add(gradient, alpha=1 - dampening)
            momenta[n].copy_(speed)
            gradient = gradient.add(speed, alpha=momentum) if nesterov else speed
        parameters[n].sub_(gradient * lr)


def _adagrad(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    sums: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    for n, gradient in _gradients(gradients, maximize, grad_scale, found_inf):
        if weight_decay:
            gradient = gradient.add(parameters[n], alpha=weight_decay)
        total = widened(sums[n]).addcmul(gradient, gradient)
        sums[n].copy_(total)
        parameters[n].sub_(gradient / (total.sqrt() + eps) * (lr / (1 + (steps[n] - 1) * lr_decay)))


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, period: int
) -> Tensor:
    overflowed = found_inf.reshape(()) != 0
    is_due = streak + 1 == period
    grown = scale * growth
    scale.copy_(torch.where(overflowed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    streak.copy_((streak + 1).masked_fill(overflowed | is_due, 0))
    return scale


KERNELS = {
    op: kernel
    for names, kernel in {
        "_fused_adam_.default,tensor_lr": _adam(is_decoupled=False),
        "_fused_adamw_.default,tensor_lr": _adam(is_decoupled=True),
        "_fused_sgd_.default,tensor_lr": _sgd,
        "_fused_adagrad_.default,tensor_lr": _adagrad,
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
        "_amp_update_scale_": _update_scale,
    }.items()
    for op in overloads(names)
}

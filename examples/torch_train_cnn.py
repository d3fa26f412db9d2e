"""Trains a small CNN with torch.compile on the emulated chip, and compares its losses with the CPU's."""

from collections.abc import Callable

import torch
from torch import nn

CLASSES = 4
SIDE = 16
BATCH = 16


def train(backend: str | None, steps: int = 50) -> list[float]:
    """The task is to tell which of four patterns lies under the noise."""
    torch.manual_seed(0)
    patterns = torch.randn(CLASSES, 1, SIDE, SIDE)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 3 * 3, CLASSES)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images), labels)

    run: Callable[..., torch.Tensor] = torch.compile(loss_of, backend=backend, fullgraph=True) if backend else loss_of
    losses = []
    for _ in range(steps):
        labels = torch.randint(CLASSES, [BATCH])
        loss = run(patterns[labels] + 2 * torch.randn(BATCH, 1, SIDE, SIDE), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    ours = train("opentrn")
    expected = train(None)
    worst = max(abs(a / b - 1) for a, b in zip(ours, expected, strict=True))
    print(f"loss {ours[0]:.4f} -> {ours[-1]:.4f} in {len(ours)} steps, at most {worst:.1e} from the CPU's")
    raise SystemExit(worst > 0.01)

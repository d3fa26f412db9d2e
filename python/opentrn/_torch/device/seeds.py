"""Each random operation has a state of its own, so its numbers do not depend on what else is in its graph."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

# The generators that were passed to the operations under way. The lock guards it.
_chosen: list[torch.Generator] = []


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    _chosen.append(torch.neuron.random.own_object(generator))
    try:
        yield
    finally:
        _chosen.pop()


def draw(generator: torch.Generator | None = None) -> np.ndarray:
    """The bytes of a key and a counter. The low half of the counter is left for the operation's elements."""
    generator = generator or (_chosen[-1] if _chosen else torch.neuron.default_generators[0])
    if generator.device.type == "cpu":
        return torch.randint(2**63 - 1, [2], generator=generator, device="cpu").numpy().view(np.uint8)
    offset = generator.get_offset()
    # PyTorch wants offsets to be multiples of 4.
    generator.set_offset(offset + 4)
    turns, counter = divmod(offset << 30, 2**64)
    return np.array([(generator.initial_seed() + turns) % 2**64, counter], np.uint64).view(np.uint8)


def for_the_host() -> torch.Generator:
    state = np.random.SeedSequence(draw().view(np.uint32)).generate_state(1)
    return torch.Generator().manual_seed(int(state[0]))

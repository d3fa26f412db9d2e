"""Classifies an image on the emulated chip with a timm model, and compares the top five with the CPU's.

python examples/torch_classify.py [MODEL] [IMAGE]
"""

import sys
from typing import Any

import timm
import torch
from PIL import Image

NAME = "timm/resnet18.a1_in1k"


def load(name: str = NAME, path: str | None = None) -> tuple[Any, torch.Tensor]:
    """With no file, the image is a fractal."""
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    image = Image.open(path) if path else Image.effect_mandelbrot((256, 256), (-0.8, 0.05, -0.7, 0.15), 100)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, prepare(image.convert("RGB"))[None]


if __name__ == "__main__":
    model, batch = load(*sys.argv[1:])
    with torch.no_grad():
        ours = torch.compile(model, backend="opentrn", fullgraph=True)(batch)
        expected = model(batch)
    top, expected_top = (scores[0].topk(5).indices.tolist() for scores in (ours, expected))
    print(f"top five {top}, on the CPU {expected_top}; scores differ by at most {(ours - expected).abs().max():.1e}")
    raise SystemExit(top != expected_top)

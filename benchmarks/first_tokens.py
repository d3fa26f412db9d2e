"""The time from starting Python to a model's twelfth token, on the neuron device and on the CPU.

usage: python -m benchmarks first-tokens [smollm2 | whisper] [cpu eager compiled compiled-static]

It needs torch and transformers. Each way runs in two processes that share a new compile cache, and each process
generates a second time for the steady rate. Times are by the clock, with CPU time in brackets.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

TOKENS = 12
WAYS = ("cpu", "eager", "compiled", "compiled-static")


def smollm2() -> tuple[Any, dict[str, Any]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    prompt = AutoTokenizer.from_pretrained(name)("The history of the computer begins with", return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(name, dtype=os.environ.get("DTYPE", "float32")), dict(prompt)


def whisper() -> tuple[Any, dict[str, Any]]:
    """It hears `$SPEECH`, a 16-bit mono WAV file at 16 kHz, or else a rising tone."""
    import wave

    import numpy as np
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    sound = np.sin(np.arange(48_000) ** 2 / 4e5)
    if path := os.environ.get("SPEECH"):
        with wave.open(path) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    name = "openai/whisper-tiny"
    features = WhisperFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    return WhisperForConditionalGeneration.from_pretrained(name), dict(features)


def measure(name: str, way: str, started: float) -> None:
    import torch

    def now() -> list[float]:
        return [time.time() - started, time.process_time()]

    model, inputs = {"smollm2": smollm2, "whisper": whisper}[name]()
    loaded = now()
    device = "cpu" if way == "cpu" else "neuron"
    model.to(device)
    settings = {name: tensor.to(device) for name, tensor in inputs.items()}
    settings.update(max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)
    if way.startswith("compiled"):
        model.forward = torch.compile(model.forward, backend="neuron", dynamic=False if "static" in way else None)
    if "static" in way:
        settings.update(cache_implementation="static", disable_compile=True)
    tokens = model.generate(**settings)[0].tolist()
    first = now()
    model.generate(**settings).tolist()
    again = [after - before for before, after in zip(first, now(), strict=True)]
    print(json.dumps({"tokens": tokens, "loaded": loaded, "twelfth token": first, "again": again}))


def main(name: str = "smollm2", *ways: str) -> None:
    expected = None
    for way in ways or WAYS:
        with tempfile.TemporaryDirectory() as cache:
            for process in ("first", "second")[way == "cpu" :]:
                command = [sys.executable, __file__, "--measure", name, way, str(time.time())]
                output = subprocess.check_output(command, env=os.environ | {"OPENTRN_CACHE": cache})
                result = json.loads(output.splitlines()[-1])
                tokens = result.pop("tokens")
                expected = expected or tokens
                times = ", ".join(f"{what} {clock:.1f} s ({cpu:.1f})" for what, (clock, cpu) in result.items())
                print(f"{name}, {way}, {process} process: {times}; same tokens: {tokens == expected}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], sys.argv[3], float(sys.argv[4]))
    else:
        main(*sys.argv[1:])

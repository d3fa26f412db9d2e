"""PyTorch's own OpInfo samples on the neuron device, against the CPU: in fp32 and bf16, forward, backward, in place.

    opentrn exec -- python tests/clients/torch_opinfo.py results.json --page torch_api_compatibility.md

The page is docs/torch_api_compatibility.md of aws-neuron/torch-neuronx, and selects the operators that it marks as
supported. Without it, all are run. An operator passes if every sample agrees and the CPU computed nothing. One that
has neither type runs in int32 or complex64. Results are saved after each operator, and a second run takes only those
that have not passed. It needs `expecttest`.
"""

import argparse
import collections
import functools
import json
import re
import sys
import warnings
from pathlib import Path

import torch
import torch_neuronx
from torch.testing._internal.common_methods_invocations import op_db

sys.path.insert(0, str(Path(__file__).parents[1] / "helpers"))
from torch_samples import assert_agree, converted, in_fp32, on_device, with_gradients  # noqa: E402

# Their values are undefined or drawn at random, so only types and shapes can be compared.
UNREPEATABLE = re.compile(
    r"empty|^rand|^normal$|^(uniform|bernoulli|multinomial|cauchy|exponential|geometric|log_normal)$|rrelu|fractional|_lowrank"
)
# The position of each one's dimension among its arguments.
ORDERING = {"topk": 2, "kthvalue": 2, "sort": 1, "argsort": 1, "msort": 1, "median": 1, "nanmedian": 1}


def plain(name):
    return name.replace("_", "").lower()


def supported_by(page):
    """Functions and methods by their names, and layers by those of their functions."""
    rows = re.findall(r"^\|\d+\|([\w.]+)[^|]*\|Y\|", page.read_text(), re.MULTILINE)
    names = set()
    for row in rows:
        owner, _, name = row.rpartition(".")
        if owner in ("torch", "Tensor"):
            names.add(plain(name))
        elif owner in ("F", "torch.nn"):
            names.update([plain(f"nn.functional.{name}"), plain(f"nn.functional.{name}_forward")])
            names.update([plain(name)] if name.endswith("softmax") else [])
    return names


def is_random(op, sample):
    has_dropout = "dropout" in op.name or sample.kwargs.get("dropout_p") or "multi_head" in op.name and sample.args[9]
    return bool(has_dropout or UNREPEATABLE.search(op.name) or op.name.startswith("resize"))


def chosen_elements(op, arguments, named, results):
    """Which of equal elements is chosen is left open, and bf16 has many. So positions count by what they hold."""
    x = arguments[0]
    if x.dtype != torch.bfloat16:
        return results
    if isinstance(results, torch.Tensor) and op.name != "argsort":
        return results.detach()
    position = ORDERING[op.name]
    dimension = named.get("dim", arguments[position] if len(arguments) > position else -1)
    values, positions = (None, results) if op.name == "argsort" else results
    positions = positions if positions.ndim == x.ndim else positions.unsqueeze(dimension)
    return values if values is None else values.detach(), x.detach().gather(dimension, positions)


def check(op, sample, compiles):
    given = [sample.input, *sample.args], sample.kwargs

    def function(*arguments, **named):
        results = op(*arguments, **named)
        if op.name in ORDERING:
            return chosen_elements(op, arguments, named, results)
        # It takes out what the mathematics leaves open, such as the signs of singular vectors.
        return sample.output_process_fn_grad(results) if op.name.startswith(("linalg", "svd")) else results

    moved = converted(on_device, given)
    if op.name == "tensor_split":
        moved[0][1:] = given[0][1:]
    if op.is_factory_function:
        moved[1]["device"] = "neuron"
    try:
        expected = with_gradients(function, *given)
    except (RuntimeError, TypeError):
        return 0

    def precise():
        return with_gradients(function, *converted(in_fp32, given))

    if compiles:
        torch.compiler.reset()
    ours = torch.compile(function, backend="neuron", dynamic=False) if compiles else function
    assert_agree(with_gradients(ours, *moved), expected, precise, not is_random(op, sample))
    if op.inplace_variant and isinstance(sample.input, torch.Tensor) and not is_random(op, sample):
        check_in_place(op, *given)
    return 1


@torch.no_grad()
def check_in_place(op, arguments, named):
    """On every other element of a larger tensor, whose others must stay."""

    def update(x, *rest, **named):
        spread = torch.stack([x, x], -1)
        op.inplace_variant(spread[..., 1], *rest, **named)
        return spread

    try:
        expected = with_gradients(update, arguments, named)
    except (RuntimeError, TypeError):
        return
    moved = converted(on_device, (arguments, named))
    precise = functools.partial(with_gradients, update, *converted(in_fp32, (arguments, named)))
    assert_agree(with_gradients(update, *moved), expected, precise)


def run(op, most, compiles, types):
    """Its status, and what went wrong or else how many samples agreed."""
    torch_neuronx.clear_op_tracking()
    has = op.supported_dtypes("cpu")
    dtypes = [each for each in (getattr(torch, name) for name in types) if each in has]
    count = 0
    for dtype in dtypes or [each for each in (torch.int32, torch.int64, torch.complex64) if each in has][:1]:
        torch.manual_seed(0)
        trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=trains))
        for position in sorted({n * len(samples) // most for n in range(most)} if samples else ()):
            try:
                count += check(op, samples[position], compiles)
            except Exception as error:
                return "fails", f"{dtype} sample {position}: {type(error).__name__}: {str(error)[:300]}"
    if fallbacks := torch_neuronx.get_fallback_ops():
        return "cpu", " ".join(fallbacks)
    return "passes" if count else "has no samples", count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--page", type=Path)
    parser.add_argument("--samples", type=int, default=8, help="the most for each operator and type, evenly spread")
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--compile", action="store_true", help="call each through torch.compile")
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    names = arguments.page and supported_by(arguments.page)
    chosen = [op for op in op_db if not names or plain(op.name) in names]
    chosen = [op for op in chosen if op.supported_dtypes("cpu") and not op.name.startswith("jiterator")]
    chosen = [op for op in chosen if re.search(arguments.only, op.full_name)]
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for op in chosen:
        if results.get(op.full_name, [""])[0] == "passes":
            continue
        results[op.full_name] = status, detail = run(op, arguments.samples, arguments.compile, arguments.types)
        arguments.results.write_text(json.dumps(results, indent=0))
        if status != "passes":
            print(f"{op.full_name}: {status}: {detail}", flush=True)
    counts = collections.Counter(results[op.full_name][0] for op in chosen)
    print(f"{len(chosen)} operators: {dict(counts)}; {counts['passes'] / len(chosen):.1%} pass")


if __name__ == "__main__":
    main()

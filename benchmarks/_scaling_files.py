"""Programs and files of any size, for `scaling`."""

import json
import random
import struct
import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH = 256
TENSORS_IN_A_SHARD = 20


def stack(layers: int, rows: int, steps: int = 1, alike: bool = True) -> str:
    """Each layer has its own weights, and ends in a softmax. With several steps, a loop repeats them all."""
    x = f"f32[{rows},{WIDTH}]"
    w = f"f32[{WIDTH},{WIDTH}]"
    state = f"(s32[], {x}, {', '.join([w] * layers)})"
    body = ["zero = f32[] constant(0)"]
    choices = random.Random(0)
    for n in range(layers):
        function = "tanh" if alike else choices.choice(["tanh", "logistic", "abs", "negate", "floor", "sign"])
        body += [
            f"p{n} = {x} dot(x{n}, w{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
            f"t{n} = {x} {function}(p{n})",
            f"e{n} = {x} exponential(t{n})",
            f"s{n} = f32[{rows}] reduce(e{n}, zero), dimensions={{1}}, to_apply=sum",
            f"b{n} = {x} broadcast(s{n}), dimensions={{0}}",
            f"x{n + 1} = {x} divide(e{n}, b{n})",
        ]
    arguments = [("x0", x), *((f"w{n}", w) for n in range(layers))]
    parameters = [f"{name} = {shape} parameter({n})" for n, (name, shape) in enumerate(arguments)]
    weights = ", ".join(name for name, _ in arguments[1:])
    counter = [f"state = {state} parameter(0)", "i = s32[] get-tuple-element(state), index=0"]
    parts = {"sum": ["a = f32[] parameter(0)", "b = f32[] parameter(1)", "ROOT c = f32[] add(a, b)"]}
    if steps > 1:
        parts["more"] = [*counter, f"n = s32[] constant({steps})", "ROOT go = pred[] compare(i, n), direction=LT"]
        parts["step"] = [
            *counter,
            *(f"{name} = {shape} get-tuple-element(state), index={n}" for n, (name, shape) in enumerate(arguments, 1)),
            *body,
            "one = s32[] constant(1)",
            "next = s32[] add(i, one)",
            f"ROOT result = {state} tuple(next, x{layers}, {weights})",
        ]
        body = [
            "zero = s32[] constant(0)",
            f"first = {state} tuple(zero, x0, {weights})",
            f"last = {state} while(first), condition=more, body=step",
            f"x{layers} = {x} get-tuple-element(last), index=1",
        ]
    parts["ENTRY main"] = [*parameters, *body[:-1], "ROOT " + body[-1]]
    return "HloModule stack\n" + "".join(name + " {\n" + "\n".join(lines) + "\n}\n" for name, lines in parts.items())


def attention(length: int) -> str:
    """Two causal heads."""
    x = f"bf16[2,{length},64]"
    square = f"[2,{length},{length}]"
    rows = f"f32[2,{length}]"
    batched = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}"
    return f"""HloModule attention
    sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
    most {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }}
    ENTRY main {{
      q = {x} parameter(0)
      k = {x} parameter(1)
      v = {x} parameter(2)
      zero = f32[] constant(0)
      least = f32[] constant(-inf)
      scores = f32{square} dot(q, k), {batched}, rhs_contracting_dims={{2}}
      query = s32{square} iota(), iota_dimension=1
      key = s32{square} iota(), iota_dimension=2
      seen = pred{square} compare(query, key), direction=GE
      hidden = f32{square} broadcast(least), dimensions={{}}
      masked = f32{square} select(seen, scores, hidden)
      top = {rows} reduce(masked, least), dimensions={{2}}, to_apply=most
      tops = f32{square} broadcast(top), dimensions={{0,1}}
      shifted = f32{square} subtract(masked, tops)
      powers = f32{square} exponential(shifted)
      total = {rows} reduce(powers, zero), dimensions={{2}}, to_apply=sum
      totals = f32{square} broadcast(total), dimensions={{0,1}}
      shares = f32{square} divide(powers, totals)
      weights = bf16{square} convert(shares)
      ROOT result = {x} dot(weights, v), {batched}, rhs_contracting_dims={{1}}
    }}"""


def sort(length: int) -> str:
    return f"""HloModule sort
    less {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }}
    ENTRY main {{
      x = f32[8,{length}] parameter(0)
      ROOT y = f32[8,{length}] sort(x), dimensions={{1}}, to_apply=less
    }}"""


def top_k(length: int, k: int) -> str:
    return f"""HloModule top
    ENTRY main {{
      x = f32[8,{length}] parameter(0)
      ROOT y = (f32[8,{k}], s32[8,{k}]) topk(x), k={k}, largest=true
    }}"""


def textproto(instructions: int) -> str:
    """A chain in which each instruction takes the two before it."""
    shape = "shape { element_type: F32 dimensions: [128, 128] }"
    lines = [f'name: "p{n}" opcode: "parameter" {shape} id: {n} parameter_number: {n}' for n in range(2)]
    choices = random.Random(0)
    for n in range(2, instructions):
        opcode = choices.choice(["add", "subtract", "maximum", "multiply"])
        lines.append(f'name: "v{n}" opcode: "{opcode}" {shape} id: {n} operand_ids: [{n - 1}, {n - 2}]')
    body = "".join(f"  instructions {{ {line} }}\n" for line in lines)
    main = f'name: "main" id: 1 root_id: {instructions - 1}\n{body}'
    return f'name: "chain" computations {{ {main}}} entry_computation_id: 1'


def taking_weights(count: int) -> str:
    """Assembly that does nothing but have inputs."""
    return "opentrn-asm 1\ntarget trn2\n" + "".join(f"input w{n} float32[{WIDTH}]\n" for n in range(count))


def save_checkpoint(folder: Path, count: int) -> None:
    places: dict[str, str] = {}
    for first in range(0, count, TENSORS_IN_A_SHARD):
        shard = {f"w{first + n}": np.ones(WIDTH, np.float32) for n in range(TENSORS_IN_A_SHARD)}
        save_file(shard, folder / f"{first}.safetensors")
        places |= dict.fromkeys(shard, f"{first}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def save_torchscript(path: Path, neff: bytes, count: int) -> None:
    """As `torch.jit.save` writes a traced module whose weights are kept beside its NEFF."""

    def text(content: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(content)) + content

    def module(attributes: dict[bytes, bytes]) -> bytes:
        return b"cm\nModule\n)\x81}(" + b"".join(text(name) + value for name, value in attributes.items()) + b"ub"

    def tensor(key: bytes) -> bytes:
        width = struct.pack("<cH", b"M", WIDTH)
        storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(key) + text(b"cpu") + width + b"tQ"
        return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0(" + width + b"t(K\1t\x89tR"

    names = [b"w%d" % n for n in range(count)]
    description = b"".join(bytes([10, len(name) + 2, 10, len(name)]) + name for name in names)
    model = b"cm\nModel\n)\x81" + text(neff) + text(description) + b"\x86b"
    root = module({b"model": model, b"weights": module({name: tensor(name) for name in names})})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("m/data.pkl", b"\x80\2" + root + b".")
        archive.writestr("m/constants.pkl", b"")
        for name in names:
            archive.writestr(f"m/data/{name.decode()}", bytes(4 * WIDTH))

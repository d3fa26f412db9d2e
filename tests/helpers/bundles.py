"""Assembles Vision-Q7 bundles from the tables that the decoder reads, for the GNU assembler."""

import functools
import re

from harness import ROOT

# The bytes of each format, and the bits that mark it.
FORMATS = {"f0": (16, 0x0100000F), "f1": (16, 0x0300000F), "n0": (8, 0xF), "n1": (8, 0x0800000F), "n2": (8, 0x1800000F)}
CONSTANTS = [-1, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32, 64, 128, 256]


def positions(text):
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",") if part]
    return [bit for ends in ranges for bit in range(ends[0], ends[-1] + 1)]


@functools.cache
def slots(name):
    """For each slot, its bits and its operations. Each of those has an opcode, and operands with a kind and bits."""
    found = []
    for line in (ROOT / f"crates/xtensa/slots/{name}.txt").read_text().splitlines():
        match line.split():
            case ["slot", _, *bits]:
                found.append((positions("".join(bits)), {}))
            case [operation, opcode, _, *operands] if operation != "#":
                fields = [(kind, positions(bits)) for kind, bits in (each.split(":") for each in operands)]
                found[-1][1][operation] = int(opcode, 16), fields
    return found


def scattered(value, bits):
    return sum((value >> n & 1) << bit for n, bit in enumerate(bits))


def held(kind, text):
    """What a field holds. A branch's operand is its distance from the bundle's start."""
    value = int(text.lstrip("avu"), 0)
    if kind in ("target", "end", "back"):
        return value - 4
    if kind in ("const", "uconst"):
        return CONSTANTS.index(value)
    if kind == "32-n":
        return 32 - value
    scale, bias = re.fullmatch(r"\w+(?:\*(\d+))?(?:\+(\d+))?", kind).groups()
    return (value - int(bias or 0)) // int(scale or 1)


def encode(name, text):
    """Of `add a2, a3, a4; nop`, in the format of this name."""
    size, bundle = FORMATS[name]
    for (bits, operations), part in zip(slots(name), text.split(";"), strict=True):
        operation, *operands = part.replace(",", " ").split()
        word, fields = operations[operation]
        for (kind, field), operand in zip(fields, operands, strict=True):
            word |= scattered(held(kind, operand), field)
        bundle |= scattered(word, bits)
    return bundle.to_bytes(size, "little")


def assembly(text):
    """Turns each `n2{ ... }` into its bytes."""
    return re.sub(r"(\w\d)\{(.*?)\}", lambda found: ".byte " + ",".join(map(str, encode(*found.groups()))), text)

"""Seeded sequences of Xtensa instructions, encoded here from the ISA manual's fields.

`a0` points at a buffer that loads and stores use, and `a1` is the stack. All other registers are fair game.
"""

import random

FREE = range(2, 16)
EXTREMES = [0, 1, 2, 31, 32, 33, 255, 256, 0x7FFF, 0x8000, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFE, 0xFFFFFFFF]
# What one sequence starts from and leaves: a2 to a15, the shift amount, the flags, the thread pointer, a buffer.
REGISTER_WORDS, BUFFER_WORDS = 17, 32
WORDS = REGISTER_WORDS + BUFFER_WORDS

THREE_REGISTERS = [0x10, 0x20, 0x30, 0x80, 0x90, 0xA0, 0xB0, 0xC0, 0xD0, 0xE0, 0xF0, 0x81, 0xC1, 0xD1, 0x62, 0x72]
THREE_REGISTERS += [0x82, 0x43, 0x53, 0x63, 0x73, 0x83, 0x93, 0xA3, 0xB3]
SAR, BR = 3, 4


def wide(word):
    return word.to_bytes(3, "little")


def narrow(word):
    return word.to_bytes(2, "little")


def rrr(top, r=0, s=0, t=0, low=0):
    return wide(top << 16 | r << 12 | s << 8 | t << 4 | low)


def special(top, number, t):
    return wide(top << 16 | number << 8 | t << 4)


def apart(code):
    """Between two jumps, each of which ends one of QEMU's blocks.

    Within a block, QEMU 7.2 keeps stale copies of the flags, and takes a right shift by 32 after `ssl` for one by 0.
    """
    jump = wide(0x3FFFF << 6 | 6)
    return jump + code + jump


def starting_values(count, seed):
    rng = random.Random(seed)
    kinds = [lambda: rng.choice(EXTREMES), lambda: rng.getrandbits(32), lambda: rng.randint(-9, 9) & 0xFFFFFFFF]
    return [rng.choice(kinds)() for _ in range(count * WORDS)]


def straight(rng):
    """An instruction that falls through, after any that make it defined."""
    r, s, t = (rng.choice(FREE) for _ in range(3))
    x, y, z, byte, bit = rng.randrange(16), rng.randrange(16), rng.randrange(16), rng.randrange(256), rng.randrange(2)
    shift = rng.randrange(1, 32)
    nonzero = wide(0x56 | t << 8 | 2 << 12) + rrr(byte | 1, 10, 15, t, 2)
    choices = [
        *[rrr(rng.choice(THREE_REGISTERS), r, s, t)] * 10,
        nonzero + rrr(rng.choice([0xC2, 0xD2, 0xE2, 0xF2]), r, s, t),
        rrr(0x60, r, bit, t),  # neg, abs
        rrr(0x40, 14 + bit, s, t),  # nsa, nsau
        rrr(rng.choice([0x23, 0x33]), r, s, x),  # sext, clamps
        apart(rrr(rng.choice([0xC3, 0xD3]), r, s, x)),  # movf, movt
        rrr(rng.randrange(min(16, 32 - shift)) << 4 | 4 | shift >> 4, r, shift & 15, t),  # extui
        rrr(byte, 12 + bit, s, t, 2),  # addi, addmi
        rrr(byte, 10, x, t, 2),  # movi
        rrr(0x01 | shift & 16, r, s, shift & 15),  # slli
        rrr(0x21 | bit << 4, r, x, t),  # srai
        rrr(0x41, r, x, t),  # srli
        apart(rrr(rng.choice([0x91, 0xB1]), r, 0, t)),  # srl, sra
        rrr(0xA1, r, s),  # sll
        rrr(0x40, x & 3, s),  # ssr, ssl, ssa8l, ssa8b
        rrr(0x40, 4, x, bit),  # ssai
        apart(rrr(rng.randrange(5) << 4 | 2, x, y, z)),  # andb, andbc, orb, orbc, xorb
        apart(rrr(0, 8 + bit, x & 12, y)),  # any4, all4
        apart(rrr(0, 10 + bit, x & 8, y)),  # any8, all8
        special(0x03, rng.choice([SAR, BR]), t),
        apart(special(rng.choice([0x13, 0x61]), BR, t)),
        rrr(0xE3, r, 14, 7) if bit else special(0xF3, 0xE7, t),  # the thread pointer
        rrr(0, 2, 0, rng.choice([0, 1, 2, 3, 8, 12, 13, 15])),  # fences, nop
        narrow(r << 12 | s << 8 | t << 4 | 10),  # add.n
        narrow(r << 12 | s << 8 | x << 4 | 11),  # addi.n
        narrow(x << 12 | s << 8 | (y & 7) << 4 | 12),  # movi.n
        narrow(s << 8 | t << 4 | 13) if x else narrow(0xF03D),  # mov.n, nop.n
    ]

    kind, size = rng.choice([(0, 1), (1, 2), (9, 2), (2, 4), (11, 4), (4, 1), (5, 2), (6, 4), (15, 4)])
    choices += [rrr(rng.randrange(4 * BUFFER_WORDS // size), kind, 0, t, 2)] * 4
    choices.append(narrow(x << 12 | t << 4 | 8 + bit))  # l32i.n, s32i.n
    return rng.choice(choices)


def branch(rng, skipped):
    """A branch over `skipped`, which is at most 60 bytes."""
    s, t, x, distance = rng.choice(FREE), rng.choice(FREE), rng.randrange(16), len(skipped) - 1
    choices = [
        *[rrr(distance, rng.choice([0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13]), s, t, 7)] * 6,
        rrr(distance, rng.choice([6, 7, 14, 15]), s, x, 7),  # bbci, bbsi
        *[wide(distance << 12 | s << 8 | (x & 3) << 6 | 0x16)] * 2,  # beqz, bnez, bltz, bgez
        *[rrr(distance, x, s, rng.choice([2, 6, 10, 14, 11, 15]), 6)] * 3,  # against a constant
        rrr(distance, rng.randrange(2), x, 7, 6),  # bf, bt
        narrow((distance - 1 & 15) << 12 | s << 8 | (8 | x & 4 | distance - 1 >> 4) << 4 | 12),  # beqz.n, bnez.n
        wide(distance << 6 | 6),  # j
    ]
    return rng.choice(choices) + skipped


def loop(rng):
    """A branch in the body may go to its end, which leaves the loop."""
    body = straight(rng) + (branch(rng, straight(rng)) if rng.randrange(2) else b"")
    body += straight(rng) if rng.randrange(4) else b""
    kind, s = rng.choice([8, 9, 10]), rng.choice(FREE)
    count = rng.randint({8: 1, 9: 0, 10: -3}[kind], 6) & 0xFFF
    clear_count = rrr(0, 10, 0, s, 2) + special(0x13, 2, s) + rrr(0, 2)
    counted = rrr(count & 255, 10, count >> 8, s, 2) + rrr(len(body) - 1, kind, s, 7, 6) + body
    return counted + special(0x03, 2, rng.choice(FREE)) + clear_count


def sequence(rng, length):
    def piece():
        kind = rng.randrange(10)
        if kind < 2:
            return branch(rng, b"".join(straight(rng) for _ in range(rng.randint(1, 3))))
        return loop(rng) if kind == 2 else straight(rng)

    return b"".join(piece() for _ in range(length))


def text(code):
    return "".join(f".byte {', '.join(map(str, code[at : at + 32]))}\n" for at in range(0, len(code), 32))


def function(number, code):
    """`void sequenceN(uint32_t *state)`, in the call0 convention."""
    saved = list(enumerate([0, 12, 13, 14, 15]))
    lines = [f".align 4\n.type sequence{number}, @function\nsequence{number}:", "addi a1, a1, -32"]
    lines += [f"s32i a{register}, a1, {4 * slot}" for slot, register in saved]
    lines += ["or a0, a2, a2", f"l32i a2, a0, {4 * (BUFFER_WORDS + 14)}", "ssl a2"]
    lines += [f"l32i a2, a0, {4 * (BUFFER_WORDS + 15)}", text(apart(special(0x13, BR, 2)))]
    lines += [f"l32i a2, a0, {4 * (BUFFER_WORDS + 16)}", text(special(0xF3, 0xE7, 2))]
    lines += [f"l32i a{register}, a0, {4 * (BUFFER_WORDS + register - 2)}" for register in FREE]
    lines.append(text(code))
    lines += [f"s32i a{register}, a0, {4 * (BUFFER_WORDS + register - 2)}" for register in FREE]
    lines.append(text(special(0x03, SAR, 2) + special(0x03, BR, 3) + rrr(0xE3, 4, 14, 7)))
    lines += [f"s32i a{2 + n}, a0, {4 * (BUFFER_WORDS + 14 + n)}" for n in range(3)]
    lines += [f"l32i a{register}, a1, {4 * slot}" for slot, register in saved]
    return "\n".join([*lines, "addi a1, a1, 32", "ret", f".size sequence{number}, . - sequence{number}\n"])


def sources(count, length, seed):
    """`work` runs each sequence on its own state."""
    rng = random.Random(seed)
    functions = "".join(function(number, sequence(rng, length)) for number in range(count))
    table = "".join(f".word sequence{number}\n" for number in range(count))
    driver = f"""
        #include <stdint.h>
        #include <string.h>
        extern void (*const sequences[])(uint32_t *state);
        void work(const uint32_t *in, uint32_t *out) {{
            memcpy(out, in, {4 * WORDS * count});
            for (int n = 0; n < {count}; n++) sequences[n](out + n * {WORDS});
        }}"""
    assembly = f".text\n.begin no-transform\n{functions}.end no-transform\n.data\n.global sequences\nsequences:\n"
    return {"sequences.s": assembly + table, "driver.c": driver}

"""Tells the test of `while register:` from any other use of a register's truth, by the caller's bytecode."""

import dis
from functools import lru_cache
from types import CodeType

# What may stand between the instruction that asks for the truth, and the jump that uses it.
_BEFORE_THE_JUMP = ("TO_BOOL", "PRECALL", "CALL", "EXTENDED_ARG")


def _is_conditional(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith("POP_JUMP")


@lru_cache(maxsize=256)
def is_loop_test(code: CodeType, offset: int) -> bool:
    """Whether a false value at `offset` leaves a loop whose every round comes back to the same test.

    Up to Python 3.13 the test is repeated at the loop's end, and jumps back to the body. From 3.14 the end jumps back
    to the one test.
    """
    instructions = list(dis.get_instructions(code))
    later = (each for each in instructions if each.offset >= offset)
    test = next(each for each in later if each.opname not in _BEFORE_THE_JUMP)
    if not (_is_conditional(test) and test.opname.endswith("IF_FALSE")):
        return False
    body = [each for each in instructions if test.offset < each.offset < test.argval]
    is_repeated = any(_is_conditional(each) and each.positions == test.positions for each in body)
    for jump in (each for each in body if "BACKWARD" in each.opname):
        if is_repeated and jump.argval == body[0].offset:
            return True
        before_the_test = [each for each in instructions if jump.argval <= each.offset < test.offset]
        is_straight = not any(each.opcode in dis.hasjrel for each in before_the_test)
        if before_the_test and is_straight and not _is_conditional(jump):
            return not any(each.opname.startswith(("STORE", "POP_TOP")) for each in before_the_test)
    return False

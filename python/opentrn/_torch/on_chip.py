"""Keeps a process that asked for the chip from running on the CPU unawares."""

import atexit
import functools
import logging
import os
import sys
from typing import Any

from .. import _native, _reports

_NOTHING_RAN = (
    "torch.compile was given opentrn's back end, but nothing ran on the chip. Call the object that it returned: other "
    "methods of a compiled module, such as `generate`, run on the CPU unless `model.forward` itself is compiled"
)
# The command's exit status for what strict mode refuses.
_REFUSED = 3

_has_run = False


@functools.cache
def expect_runs() -> None:
    """For when the back end is chosen."""
    atexit.register(_at_exit, os.getpid())
    _lift_recompile_limit()


def note_run() -> None:
    global _has_run
    _has_run = True


def record(name: str, reports: list[dict[str, Any]], on_the_cpu: list[str]) -> None:
    """Adds to each report the operations that the CPU ran. If the chip ran nothing, they get a report of their own."""
    fallbacks = [{"what": "operation", "why": f"the CPU ran {operation}"} for operation in on_the_cpu]
    tool = {"name": "opentrn", "version": _native.__version__}
    no_neff = {"report_version": 1, "tool": tool, "program": {"name": name}, "instructions": 0}
    for report in reports or [no_neff] * bool(fallbacks):
        _reports.record({**report, "fallbacks": [*report.get("fallbacks", []), *fallbacks]})


def _at_exit(process: int) -> None:
    # An uncaught exception speaks for itself, and a forked child for its parent's work.
    if _has_run or hasattr(sys, "last_value") or os.getpid() != process:
        return
    strict = _native.settings().strict
    print(f"opentrn: {'error' if strict else 'warning'}: {_NOTHING_RAN}", file=sys.stderr, flush=True)
    if strict:
        # Python ignores what a handler raises, SystemExit included.
        logging.shutdown()
        sys.stdout.flush()
        os._exit(_REFUSED)


def _lift_recompile_limit() -> None:
    """Past its limit Dynamo runs a function on the CPU. Its settings hold for one thread, so they cannot lift it."""
    from torch._dynamo import config, convert_frame

    exceeds = convert_frame.exceeds_recompile_limit

    def exceeds_and_fails(*arguments: Any) -> tuple[bool, str]:
        return exceeds(*arguments) if config.fail_on_recompile_limit_hit else (False, "")

    convert_frame.exceeds_recompile_limit = exceeds_and_fails

"""Programs of a few instructions, one for each rank."""

import subprocess
import time

from harness import EXAMPLES

EXAMPLE = EXAMPLES / "all_reduce.tasm"
HEAD = "opentrn-asm 1\ntarget trn2\noutput x float32[64]\noutput y float32[64]\n"
SPIN = "label id=1\nbranch test=always target=1"


def collective(kind="all_reduce", count=8, op="add", dtype="f32", group=0):
    return f"collective kind={kind} op={op} dtype={dtype} group={group} src=1 dst=2 count={count}"


def programs(folder, *streams, head=""):
    for rank, stream in enumerate(streams):
        (folder / f"{rank}.tasm").write_text(f"{HEAD}{head}\nengine pool\n{stream}\n")
    return folder / "{rank}.tasm"


SUM, GATHER = collective(), collective("all_gather")


def wait_for_thread(process, name):
    """It has met the other ranks once it has a thread that reads from them."""
    for _ in range(3000):
        if process.poll() is not None or name in subprocess.getoutput(f"cat /proc/{process.pid}/task/*/comm"):
            return
        time.sleep(0.02)

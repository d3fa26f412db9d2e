"""The checks of what `opentrn verify` and `opentrn check` say of programs that are known to be right, or wrong."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

from . import corpus, references, tensors
from .command import JUDGED, Failure, call, compile_hlo, tensor_bytes
from .corpus import Case
from .running import Run, Tally

# Of the tensors of all ranks together. `verify` takes about three times as much.
MOST_VERIFIED_BYTES = 4e9
# The distance, in instructions, within which docs/check.md wants a wait between those of one engine.
WINDOW = 8


def saved_inputs(case: Case, scratch: Path) -> Path:
    file = scratch / "in.safetensors"
    tensors.save_inputs(file, corpus.path(case, "neff"), references.problem(case)[0])
    return file


def verify(run: Run) -> bool:
    tally = Tally()
    for case in run.cases:
        if status := {"required": (0,), "miscompiled": (1,)}.get(case["status"]):
            with tally.attempt(case["status"], case["id"]):
                given = ["--inputs", saved_inputs(case, run.scratch), "--tolerance", case["tolerance"]]
                call("verify", corpus.path(case, "neff"), "--hlo", corpus.path(case, "hlo"), *given, statuses=status)
    return tally.close()


def ranks_named(graph: str) -> int:
    """Empty groups suit any number of ranks, and get two."""
    groups = re.findall(r"replica_groups=(\S+)", graph)
    named = [int(rank) for rank in re.findall(r"\d+", " ".join(groups))]
    return max(named, default=1 if groups else 0) + 1


def verify_models(run: Run) -> bool:
    """Takes the vendor's NEFF where there is one, and otherwise ours."""
    tally = Tally()
    for case in run.cases:
        if "neff" in case:
            neff = corpus.path(case, "neff")
            ranks = case["ranks"]
        else:
            neff = compile_hlo(corpus.graph(case), run.scratch, case["target"])
            ranks = ranks_named(corpus.graph(case).decode())
            if (size := ranks * tensor_bytes(neff)) > MOST_VERIFIED_BYTES:
                print(f"{case['id']} is left out: its tensors take {size / 1e9:.1f} GB")
                continue
        with tally.attempt(case["family"], case["id"]):
            verdict = json.loads(call("verify", neff, "--hlo", corpus.path(case, "hlo"), "--ranks", ranks, "--json"))
            worst = max(math.inf if output["error"] is None else output["error"] for output in verdict["outputs"])
            print(f"{case['id']} {case['family']} on {ranks} ranks: errors up to {worst:.1e}", flush=True)
    return tally.close()


def sanitize(run: Run) -> bool:
    tally = Tally()
    for case in run.cases:
        with tally.attempt(case["family"], case["id"]):
            inputs = saved_inputs(case, run.scratch)
            printed = call("check", corpus.path(case, "neff"), "--inputs", inputs, "--json", statuses=JUDGED)
            if findings := json.loads(printed)["findings"]:
                raise Failure(f"{len(findings)} findings, the first of the kind {findings[0]['kind']}")
    return tally.close()


def hazards(run: Run) -> bool:
    """Counts the conflicts within one engine or queue that the vendor's compiler waits for. It has no target."""
    small = [case for case in run.cases if not case["large"]]
    large = {(case["family"], case["compiler"], case["target"]): case for case in run.cases if case["large"]}
    rows: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    for case in [*small, *large.values()]:
        inputs = saved_inputs(case, run.scratch)
        for count in json.loads(call("check", corpus.path(case, "neff"), "--inputs", inputs, "--count-hazards")):
            row = rows["registers" if count["memory"] == "registers" else count["actor"]]
            column = 2 * (count["distance"] >= WINDOW)
            row[column] += count["waited"]
            row[column + 1] += count["unwaited"]
    print(f"{len(small) + len(large)} programs")
    print(f"| Within | Under {WINDOW} instructions apart: waited for | not | Further apart: waited for | not |")
    for actor, counts in sorted(rows.items()):
        print(f"| {actor} |", " | ".join(f"{count:,}" for count in counts), "|")
    return bool(rows)

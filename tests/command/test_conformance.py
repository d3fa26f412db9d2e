"""The conformance checks get their files from git, and can fail."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import COMMAND, ROOT

ADD = "HloModule m\nENTRY main {{\n x = f32[9] parameter(0)\n y = f32[9] parameter(1)\n ROOT z = f32[9] {}(x, y)\n}}"


@pytest.fixture
def conformance(tmp_path):
    """Runs a copy of the checks whose index has two NEFFs that should add, in a repository of its own."""
    repo = tmp_path / "server/owner/name"
    subprocess.run(["git", "init", "--quiet", repo], check=True)

    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", "-C", repo, *author, *arguments], text=True).strip()

    cases = []
    for name in "add", "subtract":
        compiling = [*COMMAND, "compile", "-", "--output", repo / f"{name}.neff"]
        subprocess.run(compiling, input=ADD.format(name), text=True, check=True)
        case = {"id": f"does-{name}", "family": "add", "repo": "owner/name", "large": False, "status": "required"}
        cases.append(case | {"neff": {"blob": git("hash-object", f"{name}.neff")}, "seed": 0, "tolerance": 1e-6})
    git("add", ".")
    git("commit", "--quiet", "--message", "Add two programs")
    git("config", "uploadpack.allowFilter", "true")
    git("config", "uploadpack.allowAnySHA1InWant", "true")
    shutil.copytree(ROOT / "conformance", tmp_path / "conformance")
    (tmp_path / "conformance/cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    settings = {"OPENTRN_CORPUS": str(tmp_path / "corpus"), "OPENTRN": " ".join(map(str, COMMAND))}

    def run(*arguments):
        command = [sys.executable, "-m", "conformance", *arguments, "--server", (tmp_path / "server").as_uri()]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def test_a_check_is_skipped_until_its_files_are_got_and_then_finds_the_wrong_program(conformance):
    status, printed = conformance("emulate")
    assert status == 3 and "conformance get" in printed
    assert conformance("emulate", "--every", "0")[0] == 2
    assert conformance("get", "--only", "does")[0] == 0
    status, printed = conformance("emulate")
    assert status == 1 and "FAIL does-subtract" in printed and "1 passed, 1 failed" in printed

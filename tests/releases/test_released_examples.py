"""The examples in each release's manual still run. What they print may differ."""

import io
import re
import subprocess
import tarfile

import manual
import pytest
from harness import ROOT

RELEASES = {"0.1": "90c2f07"}
# The changelog's step that a page needs. This one shows a kernel with a bug, whose call is now checked.
UPGRADES = {("90c2f07", "docs/getting-started.md"): "OPENTRN_CHECK=0"}


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


def pages():
    for release, commit in RELEASES.items():
        listed = git("grep", "-l", "-E", "^```(sh|python)", commit, "--", "README.md", "docs")
        if listed.returncode:
            yield pytest.param(None, None, marks=pytest.mark.skip(reason=f"the history lacks release {release}"))
        for name in listed.stdout.decode().split():
            page = name.removeprefix(f"{commit}:")
            # CI's PyTorch step selects tests by the word `torch`.
            needs_torch = b"# Needs PyTorch." in git("show", name).stdout
            yield pytest.param(commit, page, id=f"{release}-{page.split('/')[-1][:-3]}" + "-torch" * needs_torch)


@pytest.mark.usefixtures("as_installed")
@pytest.mark.parametrize(("commit", "page"), list(pages()))
def test_a_released_page(commit, page, tmp_path, monkeypatch):
    if step := UPGRADES.get((commit, page)):
        assert f"`{step}`" in (ROOT / "CHANGELOG.md").read_text()
        monkeypatch.setenv(*step.split("="))
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit, page, "examples").stdout)) as tar:
        tar.extractall(tmp_path / "release", filter="data")
    file = tmp_path / "release" / page
    file.write_text(re.sub(r"(?m)^```output$", "```", file.read_text()))
    done = manual.follow_apart(file, tmp_path / "release")
    assert done.returncode == 0, done.stderr

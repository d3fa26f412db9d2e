"""Files that the manual names exist, and so do the pages that the code names. `test_docs.py` checks the links."""

import re
import subprocess

import pytest
from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "conformance/README.md"])
FOLDERS = ("benchmarks", "conformance", "crates", "examples", "fuzz", "include", "python", "scripts", "tests")
# A path of the repository in a code span. One with a placeholder in capitals, as in `tests/AREA/`, is not matched.
PATH = re.compile(rf"`((?:{'|'.join(FOLDERS)})/[a-z0-9_./*-]*)`")


def absent_paths(text):
    return [path for path in PATH.findall(text) if not any(ROOT.glob(path.rstrip("/")))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_names_only_files_that_exist(page):
    assert absent_paths(page.read_text()) == []


def test_an_absent_path_is_found():
    text = "`crates/*/src`, `tests/AREA/`, `scripts/test`, `scripts/absent` and `tests/*/absent.py`"
    assert absent_paths(text) == ["scripts/absent", "tests/*/absent.py"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_code_names_only_pages_that_exist():
    # The tests are left out: they also name the pages of earlier releases and of other projects.
    search = ["git", "grep", "-ohE", r"\bdocs/[a-z-]+\.md", "--", *FOLDERS, ":!tests"]
    named = subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    assert {page for page in named if not (ROOT / page).exists()} == set()

"""The manual's examples and links, and the CI recipe. `manual.py` says how a page's blocks are run."""

import os
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import manual
import pytest
from harness import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALL_PAGES = sorted({*PAGES, *ROOT.glob("*.md"), ROOT / "conformance/README.md"})
WITH_CODE = [page for page in PAGES if any(block.language in manual.CODE for block in manual.blocks(page))]
# What a block may need that the tests never have.
OUT_OF_REACH = {
    "Linux, Rust 1.95 and, for the tests, Python 3.11",
    "a checkout, Rust 1.95 and Python 3.11 or later",
    "a checkout of that project",
    "a download from Hugging Face",
    "clones of the traces' repositories",
}
pytestmark = pytest.mark.usefixtures("as_installed")


def name_of(page):
    """CI's PyTorch step selects tests by the word `torch`."""
    return page.stem + "-torch" * any(block.need == "PyTorch" for block in manual.blocks(page))


@pytest.mark.parametrize("page", WITH_CODE, ids=name_of)
def test_examples(page):
    done = manual.follow_apart(page)
    assert done.returncode == 0, done.stderr
    unmet = set(done.stdout.splitlines()) - OUT_OF_REACH
    assert unmet <= set(manual.NEEDS)
    if unmet:
        pytest.skip(f"{page.name} passed, but for its blocks that need {' or '.join(sorted(unmet))}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("```sh\nopentrn run absent.neff | cat\ntrue\n```", "absent.neff"),
        ("```sh\nopentrn check model.neff  # exits with 1\n```", "exit status 1"),
        ("```python\nx = 1\n```\n```python\nassert x == 2\n```", "page.md:4"),
        ("```sh\necho 3 us at a.py:5\n```\n```output\n3 us at a.py:6\n```", "was not printed"),
        ("```python\n# From examples/nki/matmul.py\nno such line\n```", "is not in"),
        ("```python\n# unused.py\n```", "no later block"),
        ("```c\nint main;\n```", "give the file a name"),
    ],
)
def test_a_wrong_example_fails(text, words):
    Path("page.md").write_text(text + "\n")
    assert words in manual.follow_apart("page.md").stderr


def test_no_block_escapes_by_its_label():
    for page in PAGES:
        found = manual.blocks(page)
        assert page.read_text().count("```") == 2 * len(found), page
        assert {block.language for block in found} <= {*manual.CODE, "output", ""}, page


def test_the_readmes_first_command():
    line = manual.blocks(ROOT / "README.md")[0].text.splitlines()[1]
    assert line.startswith("cargo run --release -- ")
    assert "float32" in manual.shell(f"cd {shlex.quote(str(ROOT))}; opentrn {line.partition(' -- ')[2]}")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.stem)
def test_links(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(ALL_PAGES) - {to for to, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_the_ci_recipe(monkeypatch):
    workflow = (EXAMPLES / "ci/github-actions.yml").read_text()
    scripts = [textwrap.dedent(script) for script in re.findall(r"run: \|\n((?: {10}.*\n)+)", workflow)]
    tests, graphs, budget = (script for script in scripts if "pip " not in script)
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    monkeypatch.setenv("BUDGET_NS", re.search(r"BUDGET_NS: (\d+)", workflow)[1])
    os.mkdir("tests"), os.mkdir("graphs")
    shutil.copy(EXAMPLES / "transformer_block.hlo", "graphs")
    Path("tests/test_it.py").write_text(
        "import numpy, rms_norm\ndef test_it(): rms_norm.rms_norm(numpy.ones((128, 64), 'float32'))"
    )
    wrong, right = (block.text for block in manual.blocks(ROOT / "docs/nki-tutorial.md") if block.file == "rms_norm.py")

    Path("rms_norm.py").write_text(right)
    assert "1 passed" in manual.shell(tests + graphs + budget) and Path("out/transformer_block.html").exists()
    Path("rms_norm.py").write_text(wrong)
    with pytest.raises(AssertionError, match="uninitialized"):
        manual.shell(tests)
    monkeypatch.setenv("BUDGET_NS", "1000")
    with pytest.raises(AssertionError, match="transformer_block takes"):
        manual.shell(budget)

"""The examples in each release's manual still run. What they print may differ."""

import re
import textwrap
from pathlib import Path

import manual
import pytest
from harness import ROOT
from releases import RELEASES, checkout, git, is_in_history

# The changelog's step that a page needs. This one shows a kernel with a bug, whose call is now checked.
UPGRADES = {("0.1", "docs/getting-started.md"): "OPENTRN_CHECK=0"}
# The examples that the pages name and do not run, with fewer steps of training. The other three download a model.
# CI's PyTorch step selects tests by the word `torch`.
SCRIPTS = {
    "two-cores": "opentrn run two_cores.tasm --random-inputs",
    "flash-attention": "opentrn exec -- python nki/flash_attention.py",
    "kernel-in-jax": "opentrn exec -- python nki_in_frameworks.py jax",
    "kernel-in-torch": "opentrn exec -- python nki_in_frameworks.py torch",
    "train-in-jax": "sed -i 's/int = 50/int = 3/' jax_train_*.py; opentrn exec -- python jax_train_transformer.py 2",
    "train-in-torch": "sed -i 's/int = 50/int = 3/' torch_train_cnn.py; opentrn exec -- python torch_train_cnn.py",
}
pytestmark = pytest.mark.usefixtures("as_installed")


def pages():
    for release in filter(is_in_history, RELEASES):
        for name in git("grep", "-l", "-E", "^```(sh|python)", RELEASES[release], "--", "README.md", "docs").split():
            page = name.partition(":")[2]
            needs_torch = "# Needs PyTorch." in git("show", name)
            yield pytest.param(release, page, id=f"{release}-{Path(page).stem}" + "-torch" * needs_torch)


@pytest.mark.parametrize(("release", "page"), list(pages()))
def test_a_released_page(release, page, tmp_path, monkeypatch):
    if step := UPGRADES.get((release, page)):
        assert f"`{step}`" in (ROOT / "CHANGELOG.md").read_text()
        monkeypatch.setenv(*step.split("="))
    checkout(release, tmp_path / "release", page, "examples")
    file = tmp_path / "release" / page
    file.write_text(re.sub(r"(?m)^```output$", "```", file.read_text()))
    done = manual.follow_apart(file, tmp_path / "release")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_released_script(release, name, tmp_path):
    if "torch" in name:
        pytest.importorskip("torch")
    checkout(release, tmp_path, "examples")
    manual.shell(f"cd examples; {SCRIPTS[name]}")


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_ci_recipe_takes_its_graphs(release, tmp_path, monkeypatch):
    checkout(release, tmp_path, "examples")
    workflow = Path("examples/ci/github-actions.yml").read_text()
    scripts = [textwrap.dedent(script) for script in re.findall(r"run: \|\n((?: {10}.*\n)+)", workflow)]
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    monkeypatch.setenv("BUDGET_NS", re.search(r"BUDGET_NS: (\d+)", workflow)[1])
    manual.shell("mkdir graphs; cp examples/transformer_block.hlo graphs")
    assert "takes" in manual.shell("".join(script for script in scripts if "neff" in script))

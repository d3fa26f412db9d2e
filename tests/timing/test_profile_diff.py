"""Two profiles compared by source line, and profiles as a notebook shows them."""

import json
import pickle
import runpy
from html.parser import HTMLParser

import numpy as np
import opentrn as package
import pytest
from harness import EXAMPLES, opentrn

KERNEL = """import opentrn.nki as nki
import opentrn.nki.isa as nisa
import opentrn.nki.language as nl

@nki.jit
def kernel(x):
    y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    tile = nl.load(x)
    nisa.tensor_scalar(tile, tile, nl.add, 1.0)
    nl.store(y, tile)
    return y
"""
ADDED = "    nisa.reciprocal(tile, tile)\n    nisa.tensor_scalar("
MATMUL = EXAMPLES / "matmul.tasm"


def profile_of(path, text):
    path.write_text(text)
    return runpy.run_path(str(path))["kernel"].profile(np.ones((128, 2048), np.float32))


def test_an_edit_is_found_although_it_moves_the_lines_below(tmp_path):
    path = tmp_path / "k.py"
    before = profile_of(path, KERNEL)
    after = profile_of(path, KERNEL.replace("    nisa.tensor_scalar(", ADDED))
    diff = after.diff(before)
    first, *others = diff["source_lines"]
    assert first["source"] == {"before": None, "after": f"{path}:9"}
    assert first["busy_ns"]["change"] == pytest.approx(8 * 2048 / 0.96, rel=0.02)
    assert {"before": f"{path}:9", "after": f"{path}:10"} in [line["source"] for line in others]
    assert all(None not in line["source"].values() for line in others)
    changes = [line["critical_ns"]["change"] for line in diff["source_lines"]] + [diff["unplaced_ns"]["change"]]
    assert sum(changes) == pytest.approx(after.total_ns - before.total_ns, abs=1)
    assert "k.py:9 (new)" in str(diff) and "no source line changed" in str(after.diff(after))
    assert after.diff(pickle.loads(pickle.dumps(before))) == diff == pickle.loads(pickle.dumps(diff))
    with pytest.raises(package.InputError, match="no profile"):
        after.diff({"total_ns": 1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_takes_programs_and_saved_profiles(encoding, tmp_path):
    saved, other = tmp_path / "before.json", EXAMPLES / "vector_add.tasm"
    saved.write_text(opentrn("profile", other, "--json").stdout, encoding)
    diffs = [json.loads(opentrn("profile", MATMUL, "--diff", before, "--json").stdout) for before in (other, saved)]
    assert diffs[0] == diffs[1] == package.load(MATMUL).profile().diff(package.load(other).profile())
    assert "no source line changed" in opentrn("profile", saved, "--diff", saved).stdout


def test_the_command_refuses_other_json_and_keeps_what_it_reads(tmp_path):
    saved = tmp_path / "before.json"
    saved.write_text('{"report_version": 1}')
    assert "before.json: this is no profile" in opentrn("profile", MATMUL, "--diff", saved, status=2).stderr
    fields = json.loads(opentrn("profile", MATMUL, "--json").stdout)
    # As release 0.1 wrote it.
    del fields["source_lines"]
    for line in fields["costliest_sources"]:
        del line["operations"]
    saved.write_text(json.dumps(fields))
    opentrn("profile", MATMUL, "--diff", saved, "--html", saved, status=2)
    assert "no source line changed" in opentrn("profile", MATMUL, "--diff", saved).stdout


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = {}, ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] = dict(attributes)

    def handle_data(self, text):
        self.text += text


def test_in_a_notebook_names_stay_text(tmp_path):
    name = "\"'><img src=x onerror=alert(1)>&amp;"
    program = tmp_path / "<script>$x$.tasm"
    program.write_text(MATMUL.read_text().replace("target trn2", f"target trn2\nname {json.dumps(name)}"))
    profile = package.load(program).profile()
    page, diff = (
        Page(profile._repr_html_()),
        Page(profile.diff(package.load(EXAMPLES / "vector_add.tasm").profile())._repr_html_()),
    )
    assert name in page.text and str(program) in page.text and str(program) in diff.text
    assert {*page.tags, *diff.tags} <= {"div", "table", "tr", "th", "td", "code", "details", "summary", "iframe"}
    profile.save_html(tmp_path / "page.html")
    frame = page.tags["iframe"]
    assert (frame["sandbox"], frame["srcdoc"]) == ("allow-scripts", (tmp_path / "page.html").read_text())

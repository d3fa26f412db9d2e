"""A kernel's lines and names, in findings and in `opentrn debug`."""

import json
import linecache
import re
import runpy
from html.parser import HTMLParser

import ml_dtypes
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
import pytest
from harness import opentrn
from opentrn import ProgramError

X = np.random.default_rng(0).integers(-9, 9, (8, 6)).astype(np.float32)
FAULTY = """\
import nki
import nki.isa as nisa
import nki.language as nl

@nki.jit
def kernel(x, name=None):
    result = nl.ndarray((2, *x.shape), x.dtype, nl.shared_hbm)
    half = nl.ndarray(x.shape, x.dtype, name=name)
    nisa.dma_copy(half[:, :3], x[:, :3])
    doubled = nl.add(half, nl.load(x))  # <b>$1$</b>
    nl.store(result[0], doubled)
    return result
"""


@pytest.fixture
def faulty(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    return runpy.run_path(str(tmp_path / "faulty.py"))["kernel"]


def test_a_call_shows_the_line_and_the_variable(faulty, tmp_path):
    with pytest.raises(ProgramError) as raised:
        faulty(X)
    assert "|     doubled = nl.add(half, nl.load(x))" in str(raised.value)
    assert f"= tensor: `half`, float32[8, 6], made at {tmp_path}/faulty.py:8" in str(raised.value)
    assert [tensor["name"] for tensor in faulty.check(X, "given").errors[0]["tensors"]] == ["given"]


def test_a_saved_neff(faulty, tmp_path):
    faulty.compile(X).save(tmp_path / "kernel.neff")

    def findings():
        return json.loads(opentrn("check", tmp_path / "kernel.neff", "--json", status=1).stdout)["findings"]

    read, unwritten = findings()
    lines = [line.strip() for line in FAULTY.splitlines()]
    assert read["sites"][0]["source"] == lines[9]
    place = {"file": str(tmp_path / "faulty.py"), "line": 8}
    assert read["tensors"] == [{"name": "half", "dtype": "float32", "shape": [8, 6], **place, "source": lines[7]}]
    assert [(tensor["name"], tensor["shape"]) for tensor in unwritten["tensors"]] == [("result", [2, 8, 6])]
    (tmp_path / "faulty.py").unlink()
    read, _ = findings()
    assert read["sites"][0]["source"] is None
    assert read["tensors"] == [{"name": None, "dtype": "float32", "shape": [8, 6], **place, "source": None}]


def test_only_python_files_are_quoted(tmp_path):
    (tmp_path / "notes.txt").write_text(FAULTY)
    runpy.run_path(str(tmp_path / "notes.txt"))["kernel"].compile(X).save(tmp_path / "kernel.neff")
    report = opentrn("check", tmp_path / "kernel.neff", status=1).stdout
    assert "notes.txt:10" in report
    assert "nl.add" not in report


def test_a_file_is_quoted_whatever_its_line_endings(tmp_path):
    (source := tmp_path / "faulty.py").write_text(FAULTY)
    runpy.run_path(str(source))["kernel"].compile(X).save(tmp_path / "kernel.neff")
    expected = opentrn("check", tmp_path / "kernel.neff", status=1).stdout
    assert "nl.add" in expected
    for ending in "\r\n", "\r":
        source.write_text(FAULTY, encoding="utf-8-sig", newline=ending)
        assert opentrn("check", tmp_path / "kernel.neff", status=1).stdout == expected


def test_a_notebook_shows_its_cell_as_text(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 3>", (len(FAULTY), None, FAULTY.splitlines(True), "<cell 3>"))
    names = {}
    exec(compile(FAULTY, "<cell 3>", "exec"), names)
    tags = set()
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(names["kernel"].check(X, "<script>")._repr_html_())
    assert "script" not in tags
    assert "doubled = nl.add(half, nl.load(x))  # <b>$1$</b>" in texts
    assert "<script>, float32[8, 6], made at <cell 3>:8" in texts
    assert texts[-1] == "check found 1 error and 1 warning"


@nki.jit
def products(x):
    result = nl.ndarray((3, 6, 6), nl.float32, nl.shared_hbm)
    narrow = nl.copy(nl.load(x), nl.bfloat16)
    s1 = nl.ndarray((8, 2, 3), nl.int16, name="two words", address=(32, 512))
    nisa.dma_copy(s1, x.reshape((8, 2, 3)))
    for n in range(3):
        scaled = nl.multiply(narrow, n + 1.0)
        total = nl.ndarray((6, 6), nl.float32, nl.psum)
        nisa.nc_matmul(total, narrow, scaled)
        nl.store(result[n], nl.copy(total))
    return result


def debug(folder, kernel, *commands, status=0):
    kernel.compile(X).save(folder / "kernel.neff")
    np.savez(folder / "in.npz", x=X)
    words = [word for command in commands for word in ("-x", command)]
    return opentrn("debug", folder / "kernel.neff", "-i", folder / "in.npz", *words, status=status)


def test_tiles_by_name_hold_what_numpy_computes(tmp_path):
    first = products.func.__code__.co_firstlineno
    expected = {
        "narrow": X.astype(ml_dtypes.bfloat16),
        "narrow(2)[2:2] u16 partitions=3": X.astype(ml_dtypes.bfloat16).view(np.uint16)[:3, 1:5:2],
        '"two words"': X.astype(np.int16).reshape(8, 2, 3),
        "total": 3 * X.T @ X,
        f":{first + 7}": (3 * X).astype(ml_dtypes.bfloat16),
        "result": np.stack([n * X.T @ X for n in (1, 2, 3)]),
    }
    saves = [f"save {tmp_path}/{n}.npy {tile}" for n, tile in enumerate(expected)]
    shown = debug(tmp_path, products, "continue", "tiles", "print narrow", *saves).stdout
    for n, values in enumerate(expected.values()):
        np.testing.assert_array_equal(np.load(tmp_path / f"{n}.npy").view(values.dtype), values, strict=True)
    assert "sbuf(32,0x200)  `two words`, int16[8, 2, 3], made at " in shown
    assert f"bfloat16[8, 6]\n   p0: {' '.join(map(str, X[0]))}\n" in shown
    assert "yet to be written" in debug(tmp_path, products, "print total", status=2).stderr


@nki.jit
def spilled(x):
    result = nl.ndarray((10, 6, 6), nl.float32, nl.shared_hbm)
    tile = nl.load(x)
    sums = [nl.ndarray((6, 6), nl.float32, nl.psum, name=f"sum{n}") for n in range(10)]
    for _ in range(2):
        for n, total in enumerate(sums):
            nisa.nc_matmul(total, tile, nl.multiply(tile, n + 1.0))
    for n, total in enumerate(sums):
        nl.store(result[n], nl.copy(total))
    return result


@pytest.mark.filterwarnings("ignore::nki.SpillWarning")
def test_a_tile_is_followed_as_it_moves(tmp_path):
    """Ten sums share eight banks. No copy that a spill leaves behind is taken for the sum."""
    shown = debug(tmp_path, spilled, "watch result", "continue", "tiles", "delete", "continue", "tiles").stdout
    early, late = (re.findall(r"(sbuf|psum)\(.*`(sum\d)`", part) for part in shown.split("(opentrn) delete"))
    assert "sbuf" in dict(early + late)
    assert len({name for _, name in late}) == len(late)
    debug(tmp_path, spilled, "continue", *(f"save {tmp_path}/{name}.npy {name}" for _, name in late))
    for _, name in late:
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), 2 * (int(name[3:]) + 1) * X.T @ X)

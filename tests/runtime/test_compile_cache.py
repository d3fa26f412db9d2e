"""The cache behind JAX, PyTorch and NKI, and the pairing of a graph's donors."""

import os
import subprocess
import sys

import numpy as np
import opentrn
import pytest
from opentrn import _cache, _graphs, _native

GRAPH = b"HloModule m\nENTRY main {\n x = f32[3] parameter(0)\n ROOT y = f32[3] multiply(x, x)\n}"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENTRN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/neff-1"


def compiles(graph=GRAPH, grid=(1, 1), **flags):
    neff, *_, was_cached = _native.build_graph("m", graph, _native.Flags(**flags), grid)
    assert opentrn.load(neff).run([np.full(3, 2, "f4")])["output0"].tolist() == [4, 4, 4]
    return not was_cached


def test_it_is_keyed_on_the_graph_and_the_flags_and_survives_damage(monkeypatch, folder):
    assert [compiles(), compiles()] == [True, False]
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in [b"", whole[:100], whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]]:
        entry.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]
    assert compiles(GRAPH.replace(b"multiply", b"add")) and compiles(grid=(1, 2))
    assert compiles(target="trn1") and compiles(auto_cast="all")
    monkeypatch.setenv("OPENTRN_CACHE", str(entry))
    assert [compiles(), compiles()] == [True, True]


def test_it_is_keyed_on_the_build(tmp_path):
    def key_under(library):
        script = "import sys; sys.path.insert(0, sys.argv[1]); import _native; print(_native.cache_key([b'x']))"
        return subprocess.check_output([sys.executable, "-c", script, os.path.dirname(library)], text=True).strip()

    rebuilt = tmp_path / os.path.basename(_native.__file__)
    subprocess.run(["cp", _native.__file__, rebuilt], check=True)
    assert key_under(rebuilt) != key_under(_native.__file__) == _cache.key("x")
    assert _cache.key("ab", "c") != _cache.key("a", "bc")


def test_a_graphs_warnings_outlive_damage_and_loss(folder):
    def warns():
        with pytest.warns(UserWarning, match="f64 is narrowed"):
            _graphs.compile_graph("m", GRAPH.replace(b"f32", b"f64"), _graphs.Flags())

    warns()
    warns()
    (notes,) = folder.glob("*.bytes")
    notes.write_bytes(notes.read_bytes().replace(b"narrowed", b"harrowed"))
    warns()
    notes.unlink()
    warns()


def test_links_and_pipes_are_neither_read_nor_written_through(folder, tmp_path):
    _cache.store_bytes("real", b"content")
    elsewhere = (folder / "real.bytes").rename(tmp_path / "elsewhere")
    before = elsewhere.read_bytes()
    (folder / "link.bytes").symlink_to(elsewhere)
    os.mkfifo(folder / "pipe.bytes")
    for key in ["link", "pipe"]:
        assert _cache.find_bytes(key) is None
        _cache.store_bytes(key, b"new")
        assert _cache.find_bytes(key) == b"new"
    assert elsewhere.read_bytes() == before


def test_writers_may_race_and_be_killed(folder):
    program = (
        "import sys; from opentrn import _cache\ndata = sys.argv[1].encode() * 2**20\n"
        "_cache.store('f', data); print(flush=True)\nwhile True: _cache.store('f', data)"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, mark], stdout=subprocess.PIPE) for mark in "ab"]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        seen = {(folder / "f.neff").read_bytes() for _ in range(100)}
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert seen | {(folder / "f.neff").read_bytes()} <= {b"a" * 2**20, b"b" * 2**20}


def test_what_was_used_longest_ago_goes_past_2_gib(folder):
    for key in ["used", "unused"]:
        _cache.store_bytes(key, b"content")
    (folder / ".opentrn-killed").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    with open(folder / "large.neff", "wb") as sparse:
        sparse.truncate(2**31)
    os.utime(folder / "large.neff", (1, 1))
    assert _cache.find_bytes("used")
    _cache.store("0", b"new")
    assert sorted(path.name for path in folder.iterdir()) == ["0.neff", "used.bytes"]


def test_donors_are_paired_in_order_with_free_results_of_their_shape():
    graph = b"""HloModule m, input_output_alias={ {0}: (3, {}, may-alias) }, buffer_donor={ (0, {}), (1, {}), (2, {}) }
    ENTRY main {
      a = f32[2,3] parameter(0)
      b = s32[2,3] parameter(1)
      c = f32[2,3] parameter(2)
      d = f32[2,3] parameter(3)
      t = f32[3,2]{0,1} transpose(a), dimensions={1,0}
      ROOT all = (f32[2,3], f32[3,2]{0,1}, f32[2,3], f32[2,3]) tuple(a, t, c, d)
    }"""
    _, model = _graphs.compile_graph("m", graph, _graphs.Flags())
    assert [spec.alias for spec in model.outputs] == ["input3", None, "input0", "input2"]
    a, c, d = np.arange(18, dtype="f4").reshape(3, 2, 3)
    np.testing.assert_equal([*model.run([a, np.zeros((2, 3), "i4"), c, d]).values()], [a, a.T, c, d])

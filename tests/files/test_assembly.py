"""`inspect`, `disasm` and `asm`."""

import json

from harness import EXAMPLES, members, opentrn, vendor_neffs

STREAMS = ("PE.bin", "Activation.bin", "Pool.bin", "DVE.bin", "SP.bin")


def streams(neff):
    return {name: data for name, data in members(neff).items() if name.endswith(STREAMS)}


def test_vendor_programs_reassemble_to_the_same_instruction_bytes(tmp_path):
    # The Rust tests take every file; this holds a sample to Python's reading of the archive.
    for neff in vendor_neffs()[::10]:
        opentrn("disasm", neff, "--output", tmp_path / neff.stem)
        opentrn("asm", tmp_path / neff.stem, "--output", tmp_path / neff.name)
        assert len(streams(neff)) >= 5 and streams(tmp_path / neff.name) == streams(neff)


def test_an_edit_changes_only_its_field(tmp_path):
    opentrn("asm", EXAMPLES / "vector_add.tasm", "--output", tmp_path / "add.neff")
    opentrn("disasm", tmp_path / "add.neff", "--output", tmp_path / "text")
    dve = tmp_path / "text/core0.dve.tasm"
    dve.write_text(dve.read_text().replace("op=add", "op=subtract"))
    opentrn("asm", tmp_path / "text", "--output", tmp_path / "subtract.neff")
    before, after = (members(tmp_path / name)["sg00/DVE.bin"] for name in ("add.neff", "subtract.neff"))
    assert [at for at in range(64) if before[at] != after[at]] == [14]

    dve.write_text("\nnop colour=red\n")
    assert f"{dve}:2: `nop` has no `colour`" in opentrn("asm", dve.parent, "-o", tmp_path / "x", status=2).stderr
    assert not (tmp_path / "x").exists()


def test_no_source_is_overwritten(tmp_path):
    text = tmp_path / "text"
    opentrn("disasm", EXAMPLES / "matmul.tasm", "--output", text)
    before = {path: path.read_bytes() for path in text.iterdir()}
    (tmp_path / "link").symlink_to(text / "program.tasm")
    for output in (text / "program.tasm", text / "core0.pe.tasm", tmp_path / "link"):
        assert "never overwritten" in opentrn("asm", text, "--output", output, status=2).stderr
    assert "never overwritten" in opentrn("disasm", text, "--output", text, status=2).stderr
    assert {path: path.read_bytes() for path in text.iterdir()} == before


def test_inspect():
    overview = json.loads(opentrn("inspect", EXAMPLES / "matmul.tasm", "--json").stdout)
    assert overview["chip"] == "trn2"
    assert overview["inputs"][0] == {
        "name": "a",
        "dtype": "bfloat16",
        "shape": [256, 128],
        "bytes": 65536,
        "alias": None,
    }
    assert overview["memory"] == {"inputs": 327680, "outputs": 262144, "constants": 0, "scratch": 0}
    assert overview["instruction_mix"] == {"copy": 1, "load_weights": 2, "matmul": 2, "nop": 1, "trigger": 2}
    assert "  c  float32[128, 512]\n" in opentrn("inspect", EXAMPLES / "matmul.tasm").stdout


def test_names_cannot_steer_the_terminal(tmp_path):
    (tmp_path / "p.tasm").write_text('opentrn-asm 1\ntarget trn1\ninput "\\u001b[2J\\u009b" int8[1]\n')
    for arguments in (["inspect"], ["inspect", "--json"], ["disasm"]):
        assert "\\u001b[2J\\u009b" in opentrn(*arguments, tmp_path / "p.tasm").stdout


def test_what_is_no_program(tmp_path):
    assert "No such file" in opentrn("inspect", tmp_path / "x.neff", status=2).stderr
    assert "no NEFF, graph or disassembly" in opentrn("inspect", tmp_path, status=2).stderr
    (tmp_path / "p.tasm").write_text("target trn1\n")
    assert "starts with the line `opentrn-asm 1`" in opentrn("inspect", tmp_path / "p.tasm", status=2).stderr
    (tmp_path / "p.tasm").write_text("opentrn-asm 2\n")
    assert "version 2 is not supported" in opentrn("inspect", tmp_path / "p.tasm", status=3).stderr

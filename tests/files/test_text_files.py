"""Assembly, HLO and debugger scripts as editors and shells save them give what the plain file gives."""

import subprocess
import sys

import numpy as np
import pytest
from harness import COMMAND, EXAMPLES, opentrn
from safetensors.numpy import save_file

ADD = EXAMPLES / "vector_add.tasm"
HLO = """HloModule add
// café
ENTRY main {
  a = f32[4,8] parameter(0)
  ROOT b = f32[4,8] add(a, a), metadata={op_name="é"}
}
"""
STABLEHLO = """// café
module @add {
  func.func @main(%a: tensor<4xf32>) -> tensor<4xf32> {
    %b = stablehlo.add %a, %a : tensor<4xf32>
    return %b : tensor<4xf32>
  }
}
"""
SCRIPT = "break sp:1\n# café\n\ncontinue\nstep sp\nsemaphores\n"
FORMS = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "tabs, no final newline": lambda text: text.replace("  ", "\t").rstrip().encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("text", "ending"), [(ADD.read_text(), "TASM"), (HLO, "HLO")], ids=["assembly", "hlo"])
def test_programs(tmp_path, text, ending, form):
    (tmp_path / "plain").write_text(text)
    expected = opentrn("run", tmp_path / "plain", "--random-inputs").stdout
    (folder := tmp_path / "Mes données (2)").mkdir()
    for name in f"modèle 1.{ending}", "modèle 1.txt":
        (folder / name).write_bytes(FORMS[form](text))
        assert opentrn("run", folder / name, "--random-inputs").stdout == expected
    opentrn({"TASM": "asm", "HLO": "compile"}[ending], folder / name, "-o", folder / "modèle 1.NEFF")
    assert opentrn("run", folder / "modèle 1.NEFF", "--random-inputs").stdout == expected


@pytest.mark.parametrize("form", ["Notepad", "PowerShell", "CR"])
def test_stablehlo(tmp_path, monkeypatch, form):
    monkeypatch.setenv("OPENTRN_PYTHON", sys.executable)
    (tmp_path / "add.mlir").write_bytes(FORMS[form](STABLEHLO))
    assert "float32[4]" in opentrn("run", tmp_path / "add.mlir", "--random-inputs").stdout


@pytest.mark.parametrize("form", FORMS)
def test_debugger_scripts_in_a_file_and_through_a_pipe(tmp_path, form):
    def answers(output):
        return [line for line in output.splitlines() if not line.startswith("(opentrn)")]

    expected = answers(opentrn("debug", ADD, *(f"--command={line}" for line in SCRIPT.splitlines())).stdout)
    (script := tmp_path / "mes étapes.TXT").write_bytes(FORMS[form](SCRIPT))
    assert answers(opentrn("debug", ADD, "--script", script).stdout) == expected
    piped = subprocess.run([*COMMAND, "debug", ADD], input=script.read_bytes(), capture_output=True, check=True)
    assert answers(piped.stdout.decode()) == expected


@pytest.mark.parametrize("form", FORMS)
def test_an_error_names_its_line(tmp_path, form):
    (tmp_path / "bad.hlo").write_bytes(FORMS[form](HLO.replace("add(a, a)", "add(a, a")))
    assert "line 5" in opentrn("run", tmp_path / "bad.hlo", status=2).stderr


@pytest.mark.parametrize("stray", ["\0", "\x1b[32m"])
def test_a_control_character_does_not_make_text_a_proto(tmp_path, stray):
    (path := tmp_path / "add.hlo").write_text(HLO.replace("café", stray))
    assert "float32[4, 8]" in opentrn("run", path, "--random-inputs").stdout
    path.write_text(HLO.replace("ROOT", stray + "ROOT"))
    assert "line 5" in opentrn("run", path, status=2).stderr


@pytest.mark.parametrize("ending", ["hlo", "textproto", "mlir", "tasm", "neff"])
def test_an_empty_program(tmp_path, ending):
    (path := tmp_path / f"program.{ending}").touch()
    assert "the file is empty" in opentrn("run", path, status=2).stderr


@pytest.mark.parametrize("form", FORMS)
def test_the_index_of_a_checkpoint(tmp_path, form):
    (tmp_path / "add.hlo").write_text(HLO)
    save_file({"input0": np.full((4, 8), 21, np.float32)}, tmp_path / "1.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_bytes(FORMS[form]('{\n  "metadata": "café",\n  "weight_map": {"input0": "1.safetensors"}\n}\n'))
    for named in index, tmp_path:
        assert "42" in opentrn("run", tmp_path / "add.hlo", "--inputs", named).stdout


def test_flags_from_a_file_that_was_saved_on_windows(tmp_path, monkeypatch):
    (tmp_path / "add.hlo").write_text(HLO)
    monkeypatch.setenv("NEURON_CC_FLAGS", "\ufeff--target trn1 \\\r\n  --model-type transformer\r")
    assert "trn1" in opentrn("inspect", tmp_path / "add.hlo").stdout


@pytest.mark.parametrize(("text", "ending"), [(HLO, "hlo"), (ADD.read_text(), "tasm")], ids=["hlo", "assembly"])
def test_colour_codes_from_a_terminal_are_shown(tmp_path, text, ending):
    (path := tmp_path / f"add.{ending}").write_text("\x1b[32m" + text)
    assert r"\u{1b}" in opentrn("run", path, status=2).stderr


def test_json_that_starts_with_a_comment_is_refused_as_json(tmp_path):
    (path := tmp_path / "saved.json").write_text("// before\n{}")
    assert "line 1 column 1" in opentrn("run", ADD, "--inputs", path, status=2).stderr
    assert "line 1 column 1" in opentrn("profile", ADD, "--diff", path, status=2).stderr

"""Assembly, HLO and debugger scripts as editors and shells save them give what the plain file gives."""

import subprocess
import sys

import pytest
from harness import COMMAND, EXAMPLES, opentrn

ADD = EXAMPLES / "vector_add.tasm"
HLO = """HloModule add
// café
ENTRY main {
  a = f32[4,8] parameter(0)
  ROOT b = f32[4,8] add(a, a), metadata={op_name="é"}
}
"""
STABLEHLO = """module @add {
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


@pytest.mark.parametrize("form", ["Notepad", "PowerShell"])
def test_stablehlo_with_a_byte_order_mark(tmp_path, monkeypatch, form):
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

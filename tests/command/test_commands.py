"""The command as a newcomer meets it: its help, completions and ordinary mistakes."""

import json
import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import sys

import pytest
from harness import COMMAND, EXAMPLES, ROOT, opentrn

GRAPH = EXAMPLES / "transformer_block.hlo"
STABLEHLO = """module @m { func.func @main(%a: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.negate %a : tensor<4xf32>
  return %0 : tensor<4xf32> } }"""
NAMES = re.findall(r"(?m)^  ([a-z-]+)  ", opentrn("--help").stdout.split("Options:")[0])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opentrn("compile", GRAPH, "-o", "m.neff")


@pytest.mark.parametrize("name", [name for name in NAMES if name != "help"])
def test_the_manual_has_every_command_and_option(name):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert f"`opentrn {name}" in (ROOT / "docs/commands.md").read_text()
    options = set(re.findall(r"(?m)^ +(?:-\w, )?(--[a-z-]+)", opentrn(name, "--help").stdout)) - {"--help"}
    assert [option for option in options if not re.search(rf"{option}(?![a-z-])", manual)] == []


@pytest.mark.parametrize(
    ("line", "page"),
    [
        ("run m.neff --random-inputs --report out.json", "commands"),
        ("inspect m.neff --json", "commands"),
        (f"verify m.neff --json --hlo {shlex.quote(str(GRAPH))}", "commands"),
        ("ls --json", "commands"),
        ("top --json --interval 0.01", "commands"),
        ("check m.neff --json", "check"),
        ("profile m.neff --json", "timing"),
    ],
    ids=lambda text: text.split()[0],
)
def test_the_manual_has_every_field(tmp_path, line, page):
    printed = opentrn(*shlex.split(line)).stdout
    fields = json.loads((tmp_path / "out.json").read_text() if "out.json" in line else printed)
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [field for field in fields if f"`{field}`" not in text] == []


@pytest.mark.parametrize("name", ["check", "debug", "profile"])
def test_help_lists_only_options_of_ranks_under_ranks(name):
    section = opentrn(name, "-h").stdout.split("Ranks:")[1].split("\n\n")[0]
    assert re.findall(r"(?m)^ +(?:-\w, )?(--[a-z-]+)", section) == ["--ranks", "--algorithm", "--ranks-per-node"]


def test_bash_completes_at_a_terminal(tmp_path):
    (tmp_path / "completions").write_text(opentrn("completions", "bash").stdout)
    (tmp_path / "start").write_text('source completions; opentrn() { echo "<$*>"; }')
    ours, theirs = pty.openpty()
    settings = {"PATH": os.defpath, "TERM": "dumb", "INPUTRC": os.devnull, "HISTFILE": os.devnull}
    shell = ["bash", "--rcfile", "start", "-i"]
    with subprocess.Popen(shell, stdin=theirs, stdout=theirs, stderr=theirs, env=settings, start_new_session=True):
        os.write(ours, b"opentrn prof\tm.n\t --tar\ttrn3 --auto-cast mat\t\nopentrn cus\tbu\t--cor\t\nexit\n")
        shown = b""
        while shown.count(b">\r\n") < 2 and select.select([ours], [], [], 30)[0]:
            shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    typed = re.findall(r"<(.*)>", shown.decode())
    assert typed == ["profile m.neff --target trn3 --auto-cast matmult", "custom-op build --cores"]


@pytest.mark.parametrize("shell", ["zsh", "fish", "elvish", "powershell"])
def test_other_shells_get_every_command(shell):
    script = opentrn("completions", shell).stdout
    assert "\\u00" not in script and all(name in script for name in NAMES)


@pytest.mark.parametrize(
    ("line", "name", "advice"),
    [
        ("run {}", "kernel.py", "opentrn exec -- python"),
        ("check {}", "kernel.py", "kernel.compile(...).save"),
        ("compile {} -o x.neff", "model.ONNX", "torch.compile"),
        ("profile {}", "model.pt", "torch.compile"),
        ("run {}", "in.npz", "--inputs"),
        ("inspect {}", "op.c", "custom-op build"),
        ("compile {} -o x.neff", "add.tasm", "opentrn asm"),
        ("asm {} -o x.neff", "graph.hlo", "opentrn compile"),
        ("verify {} --hlo m.neff", "graph.hlo", "opentrn compile"),
        ("verify m.neff --hlo {}", "other.neff", "a graph or text belongs here"),
        ("exec {}", "kernel.py", "opentrn exec -- python kernel.py"),
    ],
)
def test_a_file_of_the_wrong_kind_gets_advice(tmp_path, line, name, advice):
    (tmp_path / name).write_text("something else")
    assert advice in opentrn(*line.format(name).split(), status=2).stderr


def test_advice_is_only_for_the_wrong_kind(tmp_path):
    assert "name one of them" in opentrn("run", EXAMPLES, status=2).stderr
    (tmp_path / "bad.hlo").write_text("HloModule m\nENTRY {")
    for name in ["bad.hlo", "absent.py"]:
        assert "by its name" not in opentrn("run", name, status=2).stderr
    opentrn("inspect", shutil.copy("m.neff", "m.py"))


@pytest.mark.parametrize("line", ["run", "check", "profile", "debug -x quit", "verify --hlo"])
def test_random_inputs_is_taken_wherever_inputs_are(line):
    name, *rest = line.split()
    arguments = [name, "m.neff", *rest, *[GRAPH] * (name == "verify"), "--random-inputs"]
    opentrn(*arguments, "--seed", 1)
    assert "cannot be used with" in opentrn(*arguments, "--inputs", "in.npz", status=2).stderr


def test_every_command_that_takes_a_graph_takes_its_options_and_stablehlo(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_PYTHON", sys.executable)
    (tmp_path / "negate.mlir").write_text(STABLEHLO)
    assert json.loads(opentrn("profile", "negate.mlir", "--target", "inf2", "--json").stdout)["chip"] == "trn1"
    assert json.loads(opentrn("inspect", GRAPH, "--target", "trn3", "--json").stdout)["chip"] == "trn3"
    assert "target trn1" in opentrn("disasm", GRAPH, "--target", "trn1").stdout
    assert "compiled already" in opentrn("profile", "m.neff", "--target", "trn1", status=2).stderr
    opentrn("compile", "negate.mlir", "-o", "negate.neff")
    assert opentrn("verify", "negate.neff", "--hlo", "negate.mlir").stdout.startswith("ok")


def test_an_empty_variable_is_not_set(monkeypatch):
    for name in ["OPENTRN_SIMD", "OPENTRN_COLLECTIVE_ALGORITHM", "OPENTRN_RANKS_PER_NODE"]:
        monkeypatch.setenv(name, "")
    opentrn("run", "m.neff", "--random-inputs")
    monkeypatch.setenv("OPENTRN_SIMD", "sse")
    assert "avx2" in opentrn("run", "m.neff", "--random-inputs", status=2).stderr


def copied_to(path):
    path.parent.mkdir(parents=True)
    command = [*COMMAND[:-1], shutil.copy(COMMAND[-1], path)]
    return lambda line: subprocess.run([*command, *shlex.split(line)], capture_output=True, text=True)


def test_the_command_alone_works_or_says_what_to_install(tmp_path):
    alone = copied_to(tmp_path / "cargo/bin/opentrn")
    assert [alone(line).returncode for line in ["check m.neff", "profile m.neff", "ls", "custom-op header"]] == [0] * 4
    for done in [alone("exec -- true"), alone("env")]:
        assert (done.returncode, done.stdout) == (2, "") and "pip install ." in done.stderr


def test_exec_after_cargo_run_says_what_to_build(tmp_path):
    built = copied_to(tmp_path / "target/release/opentrn")
    (tmp_path / "target/release/deps").mkdir()
    assert "libnrt.so is not built; run `cargo build --release`" in built("exec -- true").stderr


def test_exec_links_the_wheels_library_under_its_other_name(tmp_path):
    installed, library = copied_to(tmp_path / "venv/bin/opentrn"), tmp_path / "venv/lib/opentrn/lib"
    library.mkdir(parents=True)
    shutil.copy(f"{os.environ['NEURON_ROOT']}/lib/libnrt.so.1", library)
    (library / "libnrt.so").write_text("INPUT(libnrt.so.1)\n")
    assert installed("exec -- true").returncode == 0 and (library / "libnrt.so").samefile(library / "libnrt.so.1")


def test_an_output_with_an_inputs_name_is_the_graphs_fault(tmp_path):
    root = 'ROOT y = f32[4] negate(x), frontend_attributes={neff_output_names="input0"}'
    (tmp_path / "same.hlo").write_text(f"HloModule m\nENTRY e {{\n x = f32[4] parameter(0)\n {root}\n}}")
    assert 'both named "input0"' in opentrn("compile", "same.hlo", "-o", "x.neff", status=2).stderr

"""Follows a page of the manual as a reader would: `python manual.py PAGE ROOT`, with `opentrn` on the PATH.

The blocks run in order in one new folder, which holds ROOT's `examples` and the files that a reader would have.

| Block | What happens |
|---|---|
| `sh` | bash runs it, and stops at a failure. A line that ends in `# exits with N` must do so |
| `python` | it runs, with the names that the page's earlier blocks made |
| `output` | the block before printed these lines, in this order. Figures may differ, and `...` is any text |
| first line `# NAME.py` or `/* NAME.c */` | it is saved under that name, and a later block must use it |
| first line `# From PATH` | it is an excerpt: its lines are in that file, in this order |
| first line `# Needs THING.` | it runs only where `NEEDS` finds the thing |
"""

import contextlib
import importlib.util
import io
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CODE = ("sh", "python", "c")
NEEDS = {
    "PyTorch": lambda: importlib.util.find_spec("torch"),
    "pytest": lambda: importlib.util.find_spec("pytest"),
    "MPICH": lambda: shutil.which("mpiexec.mpich"),
    "gcc-xtensa-lx106 and picolibc-xtensa-lx106-elf": lambda: (
        shutil.which("xtensa-lx106-elf-gcc") and Path("/usr/lib/xtensa-lx106-elf").exists()
    ),
}
# What the reader is taken to have. `provide` makes `model.neff`, `in.safetensors` and `profile.ntff` to suit.
OWN_FILES = {
    "model.hlo": """HloModule model
ENTRY main {
  x = f32[128,512] parameter(0)
  ROOT add.3 = f32[128,512] add(x, x)
}""",
    "kernel.py": "import nki\n",
    "my_script.py": """import nki, nki.language as nl, numpy as np
@nki.jit
def double(x):
    y = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(y, nl.multiply(nl.load(x), 2.0))
    return y
assert double(np.ones((128, 512), np.float32)).min() == 2
""",
}


class Block(NamedTuple):
    line: int
    language: str
    text: str

    def heading(self, form):
        """What the comment on the first line says, if it has this form."""
        found = re.fullmatch(rf"(?:# {form}|/\* {form} \*/)", self.text.partition("\n")[0])
        return found and (found[1] or found[2])

    @property
    def need(self):
        return self.heading(r"Needs (.+)\.")

    @property
    def file(self):
        return self.heading(r"([\w-]+\.\w+)")

    @property
    def source(self):
        return self.heading(r"From (\S+)")


def blocks(page):
    text = page.read_text()
    found = re.finditer(r"(?ms)^```(\w*)\n(.*?)^```$", text)
    return [Block(text.count("\n", 0, each.start()) + 1, each[1], each[2]) for each in found]


def first_missing(wanted, text, pattern):
    lines = (" ".join(line.split()) for line in text.splitlines())
    for line in filter(None, (" ".join(line.split()) for line in wanted.splitlines())):
        if not any(re.fullmatch(".*".join(map(pattern, line.split("..."))), each) for each in lines):
            return line


def with_any_figures(text):
    """A figure is a number of its own, with its unit. That in `trn2` or `x.py:14` is none."""
    figure = r"(?<![\w:.])\d[\d.]*(?: (?:[nµum]?s|[KMG]iB|[MGT]FLOP)\b)?"
    return r"[\d.]+(?: \w+)?".join(map(re.escape, re.split(figure, text)))


def shell(script):
    script = re.sub(r"(?m)^(.*?) +# exits with (\d+)$", r'status=0; \1 || status=$?; test "$status" = \2', script)
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    # The tests keep JAX on the CPU, and a reader's shell does not.
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, f"exit status {done.returncode}:\n{done.stdout}"
    return done.stdout


def python(code, page, line, names):
    """Kernels quote their source, so the code keeps its place in the page."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile("\n" * line + code, page, "exec"), names)
    return printed.getvalue()


def provide(root):
    shutil.copytree(root / "examples", "examples")
    for name, text in OWN_FILES.items():
        Path(name).write_text(text)
    tensors = json.dumps({"input0": {"dtype": "F32", "shape": [128, 512], "data_offsets": [0, 1 << 18]}}).encode()
    values = struct.pack("<2f", 3, -0.5) * (1 << 15)
    Path("in.safetensors").write_bytes(len(tensors).to_bytes(8, "little") + tensors + values)
    shell("opentrn compile model.hlo --output model.neff; opentrn profile model.neff --ntff profile.ntff")


def follow(page, root):
    """Returns the needs that were not met."""
    all_blocks, names, printed, unmet = blocks(page), {"__name__": "__main__"}, "", set()
    for position, block in enumerate(all_blocks):
        try:
            if block.language == "output" and printed is not None:
                missing = first_missing(block.text, printed, with_any_figures)
                assert missing is None, f"{missing!r} was not printed, or not in its place:\n{printed}"
            elif block.language not in CODE:
                continue
            elif block.need and not NEEDS.get(block.need, bool)():
                unmet.add(block.need)
                printed = None
            elif block.source:
                excerpt = re.sub(r"(?m)^ *\.\.\.$", "", block.text.partition("\n")[2])
                missing = first_missing(excerpt, (root / block.source).read_text(), re.escape)
                assert missing is None, f"{missing!r} is not in {block.source}"
            elif block.file:
                Path(block.file).write_text(block.text)
                later = [each.text for each in all_blocks[position + 1 :] if each.language in CODE]
                assert any(Path(block.file).stem in text for text in later), "no later block uses this file"
            else:
                assert block.language != "c", "give the file a name, and build it in a later block"
                is_shell = block.language == "sh"
                printed = shell(block.text) if is_shell else python(block.text, page, block.line, names)
        except BaseException as error:
            error.add_note(f"in the block at {page}:{block.line}")
            raise
    return unmet


def follow_apart(page, root=ROOT):
    return subprocess.run([sys.executable, __file__, page, root], capture_output=True, text=True, timeout=600)


if __name__ == "__main__":
    chosen, checkout = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["OPENTRN_CACHE"] = f"{folder}/cache"
        provide(checkout)
        for need in sorted(follow(chosen, checkout)):
            print(need)

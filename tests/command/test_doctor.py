"""`opentrn doctor` tells an interface that works from one that is absent or broken."""

import shutil
import subprocess
import sys
import tomllib
import venv

from harness import COMMAND, ROOT, opentrn
from opentrn._jax.releases import REQUIREMENT


def states(printed):
    return {line[:20].strip(): line[20:].split(maxsplit=1) for line in printed.splitlines()[1:] if line[0] != " "}


def test_what_is_installed_works():
    found = states(opentrn("doctor", "--python", sys.executable).stdout)
    assert {found[name][0] for name in ("compile and run", "libnrt", "Python package", "NKI", "JAX")} == {"works"}
    assert "jaxlib 0." in found["JAX"][1]
    assert (found["custom operators"][0] == "works") == bool(shutil.which("xtensa-lx106-elf-gcc"))


def test_an_empty_environment_is_told_what_to_install_and_a_broken_package_is_named(tmp_path):
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    found = states(opentrn("doctor", "--python", python).stdout)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert found["JAX"] == ["absent", f"run `pip install '{extras['jax'][0]}'`"] and extras["jax"] == [REQUIREMENT]
    assert found["PyTorch"] == ["absent", f"run `pip install '{extras['torch'][0]}'`"]
    assert found["torch_xla"][0] == "absent"

    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "torch-1.dist-info").mkdir()
    (packages / "torch-1.dist-info/METADATA").write_text("Name: torch\nVersion: 1\n")
    (packages / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    done = opentrn("doctor", "--python", python, status=2)
    assert states(done.stdout)["PyTorch"] == ["BROKEN", "OSError: libtorch.so is missing"]
    assert "not working: PyTorch" in done.stderr

    (packages / "torch.py").write_text("__version__ = '2.12.1+cpu'")
    state, advice = states(opentrn("doctor", "--python", python).stdout)["PyTorch"]
    assert state == "absent" and "too old" in advice and extras["torch"][0] in advice


def test_without_python_the_command_still_works():
    done = subprocess.run([*COMMAND, "doctor", "--python", "no-such-python"], capture_output=True, text=True)
    found = states(done.stdout)
    assert done.returncode == 0 and found["compile and run"][0] == "works" and "--python" in found["NKI"][1]


def test_a_program_that_tries_nothing_does_not_work():
    state, cause = states(opentrn("doctor", "--python", "true", status=2).stdout)["NKI"]
    assert state == "BROKEN" and "no answer" in cause


def test_a_c_compiler_that_fails_is_broken_and_one_that_is_missing_is_absent(monkeypatch):
    for compiler, status, state in (shutil.which("false"), 2, "BROKEN"), ("no-such-compiler", 0, "absent"):
        monkeypatch.setenv("OPENTRN_XTENSA_CC", compiler)
        done = opentrn("doctor", "--python", "no-such-python", status=status)
        assert states(done.stdout)["custom operators"][0] == state

"""C programs, compiled against our headers and linked with the library."""

import shutil
import subprocess

import pytest
from harness import EXAMPLES, ROOT
from libnrt import ADD, assemble, compile_c


def run(source, folder, program=ADD, before=()):
    (folder / "model.neff").write_bytes(assemble(program))
    command = [*before, compile_c(source, folder), folder / "model.neff"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("checked", [False, True])
def test_the_example(tmp_path, checked):
    if checked and not shutil.which("valgrind"):
        pytest.skip("valgrind is not installed")
    valgrind = ["valgrind", "--quiet", "--leak-check=full", "--error-exitcode=9"] * checked
    done = run("examples/run_neff.c", tmp_path, (EXAMPLES / "vector_add.tasm").read_text(), valgrind)
    assert (done.stdout, done.stderr) == ("sum[128][512] 0 2 4 6\n", "")


def test_eight_threads_cycle_with_no_growth_in_memory(tmp_path):
    # The allocator counts what its threads have cached as in use.
    done = run("tests/runtime/c/cycles.c", tmp_path, before=["env", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"])
    early_heap, early_resident, heap, resident = map(int, done.stderr.split())
    # 7,200 cycles lie between the two: the smallest leak, or a page, in each would show.
    assert heap - early_heap < 20_000 and resident - early_resident < 8 << 20


def test_float_mode_fork_and_close(tmp_path):
    assert "forked after nrt_init" in run("tests/runtime/c/host_state.c", tmp_path).stderr


@pytest.mark.parametrize("compiler", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]])
def test_each_header_stands_alone(compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    subprocess.run([*compiler, "-fsyntax-only", "-Wall", "-Wextra", *ROOT.glob("include/nrt/*.h")], check=True)

"""What we assume of each MPI library's ABI, against its own header."""

import re
import shutil
import subprocess

import pytest
from harness import ROOT

SOURCE = (ROOT / "crates/collectives/src/transport/mpi/library.rs").read_text()
C_TYPES = {"c_int": "int", "*mut c_int": "int *", "*const u8": "const void *", "*mut u8": "void *"}
C_TYPES |= {"*mut Status": "MPI_Status *", "*const Status": "const MPI_Status *", "*mut c_void": "char ***"}
C_TYPES |= {"*mut H": "MPI_Request *"}
HANDLES = {"isend": ["Datatype", "Comm"], "irecv": ["Datatype", "Comm"], "get_count": ["Datatype"]}
HANDLES |= {"set_errhandler": ["Comm", "Errhandler"]}


def ours(name):
    return int(re.search(rf"const {name}: \w+ = (.*);", SOURCE)[1], 0)


def prototypes():
    """C refuses a second declaration that differs from the header's."""
    found = re.findall(r'^    (\w+) c"(MPI_\w+)" \((.*)\);', SOURCE, re.MULTILINE)
    assert len(found) >= 10
    for field, name, arguments in found:
        handles = iter(HANDLES.get(field, ["Comm"]))
        types = [f"MPI_{next(handles)}" if each == "H" else C_TYPES[each] for each in arguments.split(", ") if each]
        yield f"int {name}({', '.join(types) or 'void'});"


@pytest.mark.parametrize(("library", "prefix"), [("mpich", "MPICH"), ("openmpi", "OPEN_MPI")])
def test_constants_and_signatures(tmp_path, library, prefix):
    compiler = shutil.which(f"mpicc.{library}") or pytest.skip(f"mpicc.{library} is not installed")
    facts = [
        f"MPI_THREAD_SERIALIZED == {ours('THREAD_SERIALIZED')}",
        f"MPI_ANY_SOURCE == {ours(prefix + '_ANY_SOURCE')}",
        f"offsetof(MPI_Status, MPI_SOURCE) == {ours(prefix + '_SOURCE_OFFSET')}",
        f"sizeof(MPI_Status) <= {ours('STATUS_BYTES')} && _Alignof(MPI_Status) <= 8",
        f"MPI_MAX_LIBRARY_VERSION_STRING <= {ours('VERSION_BYTES')}",
        "MPI_SUCCESS == 0",
    ]
    handle = "int" if library == "mpich" else "void *"
    facts += [f"sizeof(MPI_{name}) == sizeof({handle})" for name in ("Comm", "Datatype", "Request", "Errhandler")]
    for name in ("COMM_WORLD", "BYTE", "ERRORS_RETURN"):
        if library == "mpich":
            facts.append(f"MPI_{name} == {ours('MPICH_' + name)}")
        else:
            assert f'c"ompi_mpi_{name.lower()}"' in SOURCE
            facts.append(f"(void *)MPI_{name} == (void *)&ompi_mpi_{name.lower()}")
    lines = ["#include <assert.h>", "#include <stddef.h>", "#include <mpi.h>", *prototypes(), "int main(void) {"]
    (tmp_path / "abi.c").write_text("\n".join([*lines, *[f"assert({fact});" for fact in facts], "}"]))
    subprocess.run([compiler, "-o", tmp_path / "abi", tmp_path / "abi.c"], check=True)
    subprocess.run([tmp_path / "abi"], check=True)

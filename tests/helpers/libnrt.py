"""libnrt through ctypes, with the prototypes that our headers declare."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, opentrn

LIBRARY = Path(os.environ["NEURON_ROOT"], "lib/libnrt.so.1")
HEADERS = "\n".join(re.sub(r"(?s)/\*.*?\*/", "", path.read_text()) for path in sorted(ROOT.glob("include/nrt/*.h")))
PROTOTYPES = {
    name: rest for name, *rest in re.findall(r"(?m)^(?=\w[\w *]*?\b(nrta?_\w+)\()(.*?)\1\(([^;]*)\);", HEADERS)
}
_CODES = re.search(r"(?s)NRT_SUCCESS = .*?}", HEADERS)[0]
STATUS = {int(code): name for name, code in re.findall(r"NRT_(\w+) = (\d+)", _CODES)}
DEVICE, HOST = 0, 1

ADD = """opentrn-asm 1
target trn2
name adder
input a float32[16]
input b float32[16]
output sum float32[16]
queue io semaphores=[s8,s9]
block io 0 semaphore=s8
  copy from=a(0)[64] to=SB(0,0x4000)[64]
  copy from=b(0)[64] to=SB(0,0x4800)[64]
block io 1 semaphore=s9
  copy from=SB(0,0x5000)[64] to=sum(0)[64]
engine sp
  trigger queue=io block=0
  trigger queue=io block=1 wait=s3>=1
  nop wait=s9>=16
engine dve
  tensor_tensor op=add dst=sbuf(0,0x5000)[16] dst_type=f32 partitions=1 wait=s8>=16 update=s3++ """
ADD += "src0=sbuf(0,0x4000)[16] src0_type=f32 src1=sbuf(0,0x4800)[16] src1_type=f32\n"
ENDLESS = ADD + "engine act\nlabel id=1\nbranch test=eq dtype=i32 src0=r1 target=1\n"


def _c_type(declaration):
    if re.match(r"\s*const char \*\w*$", declaration):
        return ctypes.c_char_p
    if "*" in declaration or "CALLBACK" in declaration:
        return c_void_p
    wide = re.match(r"\s*(size_t|u?int64_t|nrta_seq_t)", declaration)
    return ctypes.c_uint64 if wide else None if declaration.strip() == "void" else ctypes.c_int


class _Library:
    """`nrt.load(...)` calls `nrt_load` and `nrt.nrta_x` that function. A status comes back as its name less `NRT_`."""

    library = ctypes.CDLL(str(LIBRARY))

    def __getattr__(self, short):
        name = short if short.startswith("nrta_") else f"nrt_{short}"
        (kind, arguments), function = PROTOTYPES[name], getattr(self.library, name)
        function.restype, function.argtypes = _c_type(kind), [*filter(None, map(_c_type, arguments.split(",")))]

        def call(*values):
            result = function(*(value.ctypes.data if isinstance(value, np.ndarray) else value for value in values))
            return STATUS[result] if "NRT_STATUS" in kind else result

        return call


nrt = _Library()


def ok(status):
    assert status == "SUCCESS"


def result(function, *arguments, kind=c_void_p):
    """The value that a call leaves in its last argument."""
    value = kind()
    ok(function(*arguments, byref(value)))
    return value.value


@contextlib.contextmanager
def session(**settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, str(value))
        ok(nrt.init(1, b"", b""))
        try:
            yield
        finally:
            nrt.close()


@functools.cache
def assemble(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "x.tasm").write_text(text)
        opentrn("asm", Path(folder, "x.tasm"), "--output", Path(folder, "x.neff"))
        return Path(folder, "x.neff").read_bytes()


def load(text, core=0):
    neff = assemble(text) if isinstance(text, str) else text
    return result(nrt.load, neff, len(neff), core, -1)


def tensor(array, core=0, placement=DEVICE):
    handle = result(nrt.tensor_allocate, placement, core, array.nbytes, None)
    ok(nrt.tensor_write(handle, array, 0, array.nbytes))
    return handle


def read(handle, dtype=np.float32):
    data = np.empty(nrt.tensor_get_size(handle), np.uint8)
    ok(nrt.tensor_read(handle, data, 0, data.nbytes))
    return data.view(dtype)


def free(handle):
    nrt.tensor_free(byref(c_void_p(handle)))


def tensor_set(**tensors):
    handle = result(nrt.allocate_tensor_set)
    for name, member in tensors.items():
        ok(nrt.add_tensor_to_tensor_set(handle, name.encode(), member))
    return handle


def adder(text=ADD, core=0, b=0.5):
    """The arguments of `nrt_execute` for 0, 1, 2, ... plus `b`, and the output."""
    a, b, total = (tensor(x, core) for x in np.array([range(16), [b] * 16, [0] * 16], np.float32))
    return (load(text, core), tensor_set(a=a, b=b), tensor_set(sum=total)), total


def memory(core=0):
    stats = (c_size_t * 2)()
    ok(nrt.get_vnc_memory_stats(core, stats, ctypes.sizeof(stats), None))
    return tuple(stats)


def compile_c(source, folder):
    program = folder / Path(source).stem
    flags = ["-Wall", "-Wextra", "-Werror", "-pthread", "-lnrt", "-lm"]
    subprocess.run(["cc", ROOT / source, "-o", program, *flags], check=True)
    return program

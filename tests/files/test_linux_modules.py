"""What is particular to Linux stays in modules named `linux`, so that another system needs only modules of its own."""

import re

from harness import ROOT

PARTICULAR = re.compile(
    r"""memfd|futex|madvise|mremap|prctl|gettid|eventfd|epoll|inotify|pidfd|sched_[gs]etaffinity|SO_PEERCRED|TMPFILE
    |libc::syscall|Advice::|rustix|os::linux|target_os|sys\.platform|LD_LIBRARY_PATH|LD_PRELOAD
    |"/(proc|sys)/|"/dev/shm|(lib\w+|\.abi3)\.so\b""",
    re.VERBOSE,
)
# Names of the vendor's C interface hold some of the words.
NOT_CODE = re.compile(r'(?s:""".*?""")|(?m:^\s*(//|# ).*)|\bnrta?_\w+')
SOURCES = [
    *ROOT.glob("crates/*/src/**/*.rs"),
    *ROOT.glob("python/opentrn/**/*.py"),
    *ROOT.glob("python/shims/**/*.py"),
]


def test_only_the_modules_for_linux_use_what_only_linux_has():
    users = {path for path in SOURCES if PARTICULAR.search(NOT_CODE.sub("", path.read_text()))}
    assert users == {path for path in SOURCES if path.name in ("linux.rs", "_linux.py")}

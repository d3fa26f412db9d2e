"""NEFFs on disk, by a digest of all that they were compiled from.

An entry appears by a rename and carries the NEFF's own checksum, so writers need no lock, and a reader takes a
missing or damaged entry alike as a miss. NEFFs hold users' constants and are run as they are found, so the folder is
its user's alone, to read and to write.
"""

import contextlib
import functools
import hashlib
import json
import os
import time
from pathlib import Path

from . import _native
from ._errors import Error
from ._model import Model, load
from ._portability import Note

_FORMAT = "neff-1"
_MOST_BYTES = 2 << 30
# A draft that is older was left by a process that was killed.
_DRAFT_SECONDS = 3600


@functools.cache
def _compiler() -> str:
    """The version alone would miss a rebuild."""
    library = os.stat(_native.__file__)
    return f"{_native.__version__} {library.st_size} {library.st_mtime_ns}"


def key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in (_compiler(), *parts):
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def _folder(create: bool = False) -> Path | None:
    """`None` if the cache is off, or the folder is another user's."""
    if not (cache := _native.settings().cache):
        return None
    folder = cache / _FORMAT
    if create:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if not status.st_uid == folder.lstat().st_uid == os.geteuid():
        return None
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _write(path: Path, content: bytes) -> None:
    # A write follows links, and this may be one that another user left.
    if path.is_symlink():
        path.unlink()
    _native.write_file(path, content, None)
    path.chmod(0o600)


def find(key: str) -> tuple[bytes, Model] | None:
    with contextlib.suppress(OSError, Error):
        if folder := _folder():
            path = folder / f"{key}.neff"
            # Another user may have left it while the folder was open to them.
            if path.lstat().st_uid != os.geteuid():
                return None
            neff = path.read_bytes()
            model = load(neff)
            with contextlib.suppress(OSError):
                os.utime(path)
            return neff, model
    return None


def store(key: str, neff: bytes) -> None:
    """A cache that cannot be written is no error."""
    with contextlib.suppress(OSError, Error):
        if folder := _folder(create=True):
            _write(folder / f"{key}.neff", neff)
            # Listing the folder is slow, so only large entries and one small one in 16 do it.
            if key.startswith("0") or len(neff) > _MOST_BYTES >> 8:
                _trim(folder)


def find_notes(key: str) -> list[Note]:
    """The compiler's warnings about a graph."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if folder := _folder():
            notes = json.loads((folder / f"{key}.notes").read_bytes())
            return [(rule, text, file, line) for rule, text, file, line in notes]
    return []


def store_notes(key: str, notes: list[Note]) -> None:
    with contextlib.suppress(OSError, Error):
        if notes and (folder := _folder()):
            _write(folder / f"{key}.notes", json.dumps(notes).encode())


def _trim(folder: Path) -> None:
    """The entries that were used longest ago go first. Others may be trimming too."""
    entries = []
    total = 0
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.suffix in (".neff", ".notes"):
                entries.append((status.st_mtime, status.st_size, path))
            elif path.name.startswith(".opentrn-") and status.st_mtime < time.time() - _DRAFT_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)

"""The build back end: maturin's, once the command, libnrt, the headers and the shims are in its data folder.

They install as `bin/opentrn` and `lib/opentrn` under the environment's prefix, off every search path until
`opentrn exec` adds them, so they shadow nothing of the vendor's.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped, import-not-found, unused-ignore]

DATA = Path("python/packaging/data")
NEURONX_CC = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/../../../bin/opentrn" neuronx-cc "$@"\n'

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist


def _build() -> dict[str, Path]:
    """Returns what cargo made, by file name."""
    if not shutil.which("cargo"):
        raise SystemExit("Building opentrn needs Rust 1.95 or later, and `cargo` is not on the PATH.")
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {Path(name).name: Path(name) for line in messages for name in json.loads(line).get("filenames", [])}


def _install(built: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(built, place)
    if shutil.which("strip"):
        subprocess.run(["strip", "--strip-debug", place], check=True)


def _gather() -> None:
    built, sdk = _build(), DATA / "data/lib/opentrn"
    _install(built["opentrn"], DATA / "scripts/opentrn")
    # A wheel cannot hold a link.
    for name in ["libnrt.so.1", "libnrt.so"]:
        _install(built["libnrt.so"], sdk / "lib" / name)
    shutil.copytree("include", sdk / "include")
    shutil.copytree("python/shims", sdk / "python", ignore=shutil.ignore_patterns("__pycache__"))
    (sdk / "bin").mkdir()
    (sdk / "bin/neuronx-cc").write_text(NEURONX_CC)
    (sdk / "bin/neuronx-cc").chmod(0o755)


@contextmanager
def _data_folder() -> Iterator[None]:
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(DATA)


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    with _data_folder():
        _gather()
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    with _data_folder():
        return maturin.build_sdist(sdist_directory, config_settings)

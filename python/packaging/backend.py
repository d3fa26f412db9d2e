"""The build back end: maturin's, once the command, the libraries, the headers and the shims are in its data folder.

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
STAND_IN = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/../../../bin/opentrn" {command} "$@"\n'

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
os.environ["MATURIN_NO_INSTALL_RUST"] = "1"
# Or else PyO3 asks an interpreter, which maturin names differently from cargo, and is compiled once for each.
os.environ.setdefault("PYO3_CONFIG_FILE", str(Path(__file__).resolve().with_name("pyo3.txt")))

get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist


def _build() -> dict[str, Path]:
    """Returns what cargo made, by file name."""
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SystemExit("cargo could not build opentrn, and says why above. It needs Rust 1.95 and a C compiler.")
    messages = map(json.loads, done.stdout.splitlines())
    return {Path(name).name: Path(name) for message in messages for name in message.get("filenames", [])}


def _install(built: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(built, place)


def _gather() -> None:
    built = _build()
    sdk = DATA / "data/lib/opentrn"
    _install(built["opentrn"], DATA / "scripts/opentrn")
    _install(built["libnrt.so"], sdk / "lib/libnrt.so.1")
    # In the package, where JAX finds it without `opentrn exec`.
    _install(built["libopentrn_pjrt.so"], DATA / "platlib/opentrn/libopentrn_pjrt.so")
    # A wheel cannot hold a link, and a copy could be loaded beside the original. `opentrn exec` makes this a link.
    (sdk / "lib/libnrt.so").write_text("INPUT(libnrt.so.1)\n")
    shutil.copytree("include", sdk / "include")
    shutil.copytree("python/shims", sdk / "python", ignore=shutil.ignore_patterns("__pycache__"))
    (sdk / "bin").mkdir()
    for command in ("neuronx-cc", "neuron-profile"):
        (sdk / "bin" / command).write_text(STAND_IN.format(command=command))
        (sdk / "bin" / command).chmod(0o755)


@contextmanager
def _data_folder() -> Iterator[None]:
    if not shutil.which("cargo"):
        raise SystemExit("Building opentrn needs Rust 1.95 or later, and `cargo` is not on the PATH.")
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(DATA)


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    """So that pip finds a conflict among dependencies before the long build, and not after it."""
    with _data_folder():
        return maturin.prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_editable(*_arguments: object, **_options: object) -> str:
    raise SystemExit(
        "opentrn has no editable install. Use `pip install .`, or work in place: after `cargo build --release`, "
        "`target/release/opentrn exec -- python` finds the checkout's package."
    )


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    with _data_folder():
        _gather()
        return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    with _data_folder():
        return maturin.build_sdist(sdist_directory, config_settings)

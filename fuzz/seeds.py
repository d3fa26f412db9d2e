"""Makes each fuzz target's first inputs in fuzz/corpus, from our examples and the programs that our tests run."""

import contextlib
import gzip
import hashlib
import hmac
import io
import json
import os
import random
import re
import struct
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from jaxlib import _hlo, _jax  # type: ignore[attr-defined]

ROOT = Path(__file__).resolve().parent.parent
OPENTRN = ROOT / "target/release/opentrn"
VENDOR = Path(os.environ.get("OPENTRN_CORPUS", "~/.cache/opentrn/corpus")).expanduser()
MAX_BYTES = 96 << 10
TESTS = "casts collectives custom_operators dma_and_control *_instructions tensor_engine"
# Stands in for the command, and keeps the programs that it is given.
RECORDER = """#!/bin/bash
for word; do
    case $word in *.tasm | *.hlo) mkdir -p "{folder}/$$" && cp "$word" "${{word%/*}}"/*.elf "{folder}/$$" ;; esac
done 2>/dev/null
exec "{opentrn}" "$@"
"""


def keep(target: str, data: bytes) -> None:
    if len(data) <= MAX_BYTES:
        (ROOT / "fuzz/corpus" / target).mkdir(parents=True, exist_ok=True)
        (ROOT / "fuzz/corpus" / target / hashlib.sha1(data).hexdigest()).write_bytes(data)


def made(output: Path, *command: str | Path) -> bytes:
    """Empty if the command fails, as it does for the programs that the tests break on purpose."""
    failed = subprocess.run([OPENTRN, *command, output], capture_output=True, check=False).returncode
    return b"" if failed else output.read_bytes()


def programs(scratch: Path) -> Iterator[Path]:
    """Leaves out those that differ from an earlier one only in their numbers."""
    recorder = scratch / "record"
    recorder.write_text(RECORDER.format(folder=scratch, opentrn=OPENTRN))
    tests = [path for name in TESTS.split() for path in ROOT.glob(f"tests/*/test_{name}.py")]
    environment = {**os.environ, "OPENTRN": f"bash {recorder}"}
    if not any(scratch.rglob("*.tasm")):
        subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=environment, check=False)
    seen = set()
    for folder in ROOT / "examples", ROOT / "tests", ROOT / "crates", scratch:
        for path in sorted([*folder.rglob("*.tasm"), *folder.rglob("*.hlo")], key=lambda path: path.stat().st_size):
            outline = re.sub(rb"0x\w+|\d+", b"", path.read_bytes())
            if outline not in seen:
                seen.add(outline)
                yield path


def keep_neff(neff: bytes) -> None:
    """In the form that src/members.rs reads."""
    with tarfile.open(fileobj=io.BytesIO(neff[1024:])) as tar:
        members = {entry.name: file.read() for entry in tar if (file := tar.extractfile(entry))}
    # Nothing reads the vendor's tables of coefficients, which are most of a small NEFF.
    members = {name: b"" if re.search(r"_(bkt|ctrl|table)\.bin", name) else data for name, data in members.items()}
    for name in [name for name in members if name.endswith(".json")]:
        members[name] = re.sub(rb"\n\s*", b"\n", members[name])
    for target in "neff", "emulator":
        keep(target, b"".join(b"\n@@@" + name.encode() + b"\n" + data for name, data in members.items()))
    for name, data in members.items():
        if re.search(r"(PE|Activation|Pool|DVE|SP)\d*\.bin", name):
            keep("instruction", data[64 * random.randrange(len(data) // 64 + 1) :][:128])


def keep_hlo(data: bytes) -> None:
    """In both forms, if XLA reads it."""
    is_text = b"parameter(" in data or b"ENTRY" in data
    keep("hlo_text" if is_text else "hlo_proto", data)
    with contextlib.suppress(RuntimeError, UnicodeDecodeError):
        if is_text:
            keep("hlo_proto", _hlo.hlo_module_from_text(data.decode()).as_serialized_hlo_module_proto())
        else:
            keep("hlo_text", _hlo.HloModule.from_serialized_hlo_module_proto(data).to_string().encode())


def keep_templates() -> None:
    """The compiler's cases, each with the last of every list of values."""
    for path in (ROOT / "crates/lower/tests").rglob("*.hlo"):
        for case in re.split(r"(?=HloModule)", path.read_text())[1:]:
            for name, values in re.findall(r"// ([A-Z]): (.*)", case):
                case = case.replace(f"${name}", values.split()[-1])
            kind = (re.findall(r"(\w+)\[", case) or ["f32"])[0]
            reducer = f"reducer {{ a = {kind}[] parameter(0) b = {kind}[] parameter(1) c = {kind}[] add(a, b) }}"
            case = case.replace("\n", f"\n{reducer}\n", 1)
            keep_hlo(re.sub(r"to_apply=(add|m..imum|multiply)\b", "to_apply=reducer", case).encode())


def keep_tensors() -> None:
    def saved(save: Callable[..., None], *arrays: np.ndarray) -> bytes:
        save(file := io.BytesIO(), *arrays)
        return file.getvalue()

    plain = np.arange(24).reshape(2, 3, 4)
    arrays = [plain.astype(dtype) for dtype in ("<f4", ">i2", "?", ml_dtypes.bfloat16)] + [plain.T, plain[:0]]
    for array in arrays:
        keep("tensors", saved(np.save, array))
        keep("tensors", saved(np.savez, array, plain[0]))
        keep("tensors", saved(np.savez_compressed, array))
    keep("tensors", safetensors.numpy.save({"a": arrays[0], "b": plain[:0]}, {"format": "np"}))
    keep("tensors", json.dumps({"metadata": {}, "weight_map": {"a": "1.safetensors", "b": "x/2.safetensors"}}).encode())


def keep_programs(scratch: Path) -> None:
    """A small NEFF in each kind of file that holds one. The target puts a bare pickle into an archive itself."""

    def text(content: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(content)) + content

    def module(attributes: dict[bytes, bytes]) -> bytes:
        return b"cm\nModule\n)\x81}(" + b"".join(text(name) + value for name, value in attributes.items()) + b"ub"

    (scratch / "small.hlo").write_text("ENTRY e { w = f32[2,3] parameter(0) ROOT n = f32[2,3] negate(w) }")
    neff = made(scratch / "out.neff", "compile", scratch / "small.hlo", "-o")
    model = b"cm\nModel\nq\0)\x81" + text(neff) + text(b"\n\x0b\n\x06input02\x01w") + b"\x86q\1b"
    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu") + b"K\x0ctQ"
    weight = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\1(K\2K\3t(K\1K\2t\x89tR"
    pickle = b"\x80\2" + module({b"model": model, b"weights": module({b"w": weight})}) + b"."
    keep("programs", pickle)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in ("data.pkl", pickle), ("constants.pkl", b""), ("data/0", bytes(48)):
            archive.writestr(f"model/{name}", data)
    keep("programs", file.getvalue())
    config = "".join(f"\\{byte:03o}" for byte in neff)
    wrapper = _hlo.hlo_module_from_text(f"""HloModule m ENTRY e {{
        w = f32[3,2] parameter(0)  t = f32[2,3] transpose(w), dimensions={{1,0}}
        ROOT r = (f32[2,3]) custom-call(t), custom_call_target="AwsNeuronNeff", backend_config="{config}" }}""")
    keep("programs", wrapper.as_serialized_hlo_module_proto())
    keep("programs", gzip.compress(neff))
    for path in ROOT.glob("examples/*.textproto"):
        keep("hlo_textproto", path.read_bytes())


def keep_handshakes() -> None:
    def frame(rank: int, note: object) -> bytes:
        text = json.dumps(note).encode()
        return struct.pack("<II", rank, len(text) + 4) + text + struct.pack("<I", len(text))

    greeting = b"opentrn ranks 2\n"
    identity = struct.pack("<II", 1, 4)
    intent = {"what": "a barrier", "origin": "x"}
    caller, listener = (
        hmac.digest(b"token", role + bytes(32) + identity, "sha256") for role in (b"caller", b"listener")
    )
    keep("handshake", greeting + bytes(16) + identity + caller)
    keep("handshake", greeting + bytes(16) + listener + b"\x01\x02no")
    waits = [{"rank": rank, "peer": 1, "lane": "Intents", "seen": 0, "intent": intent} for rank in (2, 1)]
    notes = ["Data", "Receipt", {"Parcel": intent}, {"Abort": {"cause": "x"}}, {"Trail": waits}]
    for note in [*notes, {"Probe": waits}, {"Probe": waits[:1]}]:
        frames = frame(0, note) + frame(0, {"Intent": intent}) + frame(3, {"Intent": intent})
        keep("handshake", greeting + bytes(16) + listener + bytes(2) + frames)


def keep_pjrt_options() -> None:
    for replicas, partitions in [(1, 1), (1, 8), (4, 1), (2, 3)]:
        options = _jax.CompileOptions()
        options.num_replicas = replicas
        options.num_partitions = partitions
        devices = np.arange(replicas * partitions)[::-1].reshape(replicas, partitions)
        options.device_assignment = _jax.DeviceAssignment.create(devices)
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True, False]
        serialised = options.SerializeAsString()
        keep("pjrt_options", serialised)
        keep("pjrt_options", b"opentrn executable 2\n" + struct.pack("<Q", len(serialised)) + serialised + b"module")


def keep_bundles() -> None:
    """Each operation of each slot, beside `nop`s. The tests' assembler makes them."""
    sys.path.insert(0, str(ROOT / "tests/helpers"))
    import bundles  # type: ignore[import-not-found]

    for name, (size, mark) in bundles.FORMATS.items():
        slots = bundles.slots(name)
        nops = [bundles.scattered(operations["nop"][0], bits) for bits, operations in slots]
        for (bits, operations), nop in zip(slots, nops, strict=True):
            for opcode, _ in operations.values():
                keep("bundles", (mark + sum(nops) - nop + bundles.scattered(opcode, bits)).to_bytes(size, "little"))


def main(scratch: Path) -> None:
    random.seed(0)
    keep_tensors()
    keep_programs(scratch)
    keep_handshakes()
    keep_pjrt_options()
    keep_templates()
    for source in [*ROOT.glob("examples/operators/*.c"), *ROOT.glob("tests/operators/c/*.c")]:
        for target in "trn1", "trn3":
            build = ["custom-op", "build", "--cores", "1", "--target", target]
            keep("elf", made(scratch / "out.elf", *build, source, "-o"))
    keep_bundles()
    for number, path in enumerate(programs(scratch)):
        if path.suffix == ".hlo":
            keep_hlo(path.read_bytes())
        else:
            keep("assembly", path.read_bytes())
        if neff := made(scratch / "out.neff", "compile" if path.suffix == ".hlo" else "asm", path, "-o"):
            keep_neff(neff)
            if number < 8:
                keep("neff", neff[:0xAC] + bytes(32) + neff[0xCC:])
            if number < 8 or number % 16 == 0:
                keep("ntff", made(scratch / "out.ntff", "profile", scratch / "out.neff", "--ntff"))
    for path in scratch.rglob("*.elf"):
        keep("elf", path.read_bytes())
    for path in sorted(VENDOR.glob("*.neff")):
        if path.stat().st_size < MAX_BYTES:
            keep_neff(path.read_bytes())
    for path in VENDOR.glob("*.hlo"):
        keep_hlo(path.read_bytes())
    for path in VENDOR.glob("*.ntff"):
        keep("ntff", path.read_bytes())


if __name__ == "__main__":
    (ROOT / "fuzz/target/recorded").mkdir(parents=True, exist_ok=True)
    main(ROOT / "fuzz/target/recorded")

"""Makes each fuzz target's first inputs in fuzz/corpus, from our examples and the programs that our tests run."""

import ast
import contextlib
import functools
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
from typing import Any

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


def joined(members: dict[str, bytes]) -> bytes:
    """In the form that src/members.rs reads."""
    return b"".join(b"\n@@@" + name.encode() + b"\n" + data for name, data in members.items())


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
    with tarfile.open(fileobj=io.BytesIO(neff[1024:])) as tar:
        members = {entry.name: file.read() for entry in tar if (file := tar.extractfile(entry))}
    # Nothing reads the vendor's tables of coefficients, which are most of a small NEFF.
    members = {name: b"" if re.search(r"_(bkt|ctrl|table)\.bin", name) else data for name, data in members.items()}
    for name in [name for name in members if name.endswith(".json")]:
        members[name] = re.sub(rb"\n\s*", b"\n", members[name])
    for target in "neff", "emulator", "routes":
        keep(target, joined(members))
    for name, data in members.items():
        if re.search(r"(PE|Activation|Pool|DVE|SP)\d*\.bin", name):
            keep("instruction", data[64 * random.randrange(len(data) // 64 + 1) :][:128])


@functools.cache
def schema() -> dict[str, Any]:
    """The reader's tables of fields. A field's kind is a word, a table's name, or a table."""
    source = (ROOT / "crates/hlo/src/read/textproto/schema.rs").read_text()
    source = re.sub(r"Enumeration\(.*?\)", "Integer", re.sub(r"//.*", "", source), flags=re.DOTALL)
    tables = re.findall(r"static (\w+): \[Field; \d+\] =\s*(.*?);", source.replace("Message(&", "("), re.DOTALL)
    return {name: ast.literal_eval(re.sub(r"\b[A-Z]\w+", r'"\g<0>"', table)) for name, table in tables}


def textproto(message: bytes, table: Any) -> Iterator[str]:
    def varint(stream: io.BytesIO) -> int:
        byte = stream.read(1)[0]
        return byte if byte < 0x80 else byte - 0x80 + (varint(stream) << 7)

    fields = {tag: (name, kind) for name, tag, kind in (schema()[table] if isinstance(table, str) else table)}
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        tag, wire_type = divmod(varint(stream), 8)
        name, kind = fields.get(tag, (None, None))
        if wire_type == 0:
            yield f"{name or 'other'}: {varint(stream)}"
            continue
        data = stream.read({1: 8, 5: 4}.get(wire_type) or varint(stream))
        if kind == "Text":
            yield f"{name}: {repr(data)[1:]}"
        elif kind in ("Float", "Double"):
            yield f"{name}: {np.frombuffer(data, np.float32 if kind == 'Float' else np.float64).tolist()}"
        elif kind in ("Integer", "Boolean"):
            packed = io.BytesIO(data)
            yield f"{name}: {[varint(packed) for byte in data if byte < 0x80]}"
        elif kind:
            yield from (f"{name} {{", *textproto(data, kind), "}")


def keep_hlo(data: bytes) -> None:
    """In every form, if XLA reads it."""
    is_text = b"parameter(" in data or b"ENTRY" in data
    keep("hlo_text" if is_text else "hlo_proto", data)
    with contextlib.suppress(RuntimeError, UnicodeDecodeError):
        if is_text:
            data = _hlo.hlo_module_from_text(data.decode()).as_serialized_hlo_module_proto()
            keep("hlo_proto", data)
        else:
            keep("hlo_text", _hlo.HloModule.from_serialized_hlo_module_proto(data).to_string().encode())
        keep("hlo_textproto", "\n".join(textproto(data, "MODULE")).encode())


def keep_templates(scratch: Path) -> None:
    """The compiler's cases, each with the last of every list of values."""
    for path in (ROOT / "crates/lower/tests").rglob("*.hlo"):
        for case in re.split(r"(?=HloModule)", path.read_text())[1:]:
            for name, values in re.findall(r"// ([A-Z]): (.*)", case):
                case = case.replace(f"${name}", values.split()[-1])
            kind = (re.findall(r"(\w+)\[", case) or ["f32"])[0]
            reducer = f"reducer {{ a = {kind}[] parameter(0) b = {kind}[] parameter(1) c = {kind}[] add(a, b) }}"
            case = case.replace("\n", f"\n{reducer}\n", 1)
            case = re.sub(r"to_apply=(add|m..imum|multiply)\b", "to_apply=reducer", case)
            keep_hlo(case.encode())
            source = scratch / "case.txt"
            source.write_text(case)
            cores = random.choice("12")
            if neff := made(scratch / "out.neff", "compile", source, "--target", "trn2", "--lnc", cores, "-o"):
                keep_neff(neff)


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
    shards = {
        "1.safetensors": safetensors.numpy.save({"a": arrays[0], "b": plain[:0], "c": arrays[3]}),
        "2.safetensors": safetensors.numpy.save({"c": arrays[2], "d": plain}, {"format": "pt"}),
    }
    places = {"a": "1.safetensors", "b": "./1.safetensors", "c": "2.safetensors"}
    text = json.dumps({"metadata": {"total_size": 120}, "weight_map": places}, indent=2)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        index = {"model.safetensors.index.json": text.encode(encoding)}
        keep("shards", joined(index | shards))
        keep("shards", joined(index | shards | {"a.npy": saved(np.save, plain)}))
    keep("shards", joined(shards))


def keep_torchscript(neff: bytes, target: str) -> None:
    """The vendor's form and ours, each as an archive and as members that the target puts into one."""

    def text(content: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(content)) + content

    def module(attributes: dict[bytes, bytes]) -> bytes:
        return b"cm\nModule\n)\x81}(" + b"".join(text(name) + value for name, value in attributes.items()) + b"ub"

    def tensor(key: bytes, stored: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
        def number(value: int) -> bytes:
            return struct.pack("<cB", b"K", value) if value < 256 else struct.pack("<cH", b"M", value)

        storage = b"(" + text(b"storage") + b"ctorch\nStorage\n" + text(key) + text(b"cpu") + number(stored) + b"tQ"
        view = b"".join(b"(" + b"".join(map(number, numbers)) + b"t" for numbers in (shape, strides))
        return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + number(0) + view + b"\x89tR"

    ports = b"\n\x11\n\x06input0\x12\2\2\3\x18\1" + b"2\1w" + b"\x12\x09\n\x07output0"
    model = b"c__torch__.torch.classes.neuron\nModel\nq\0)\x81" + text(neff) + b"q\2" + text(ports) + b"\x86q\1b"
    again = b"h\0)\x81h\2" + text(ports) + b"\x86b"
    port = {"name": "input0", "dtype": "float32", "shape": [2, 3], "key": "w"}
    description = json.dumps({"inputs": [port], "outputs": []}).encode()
    package = b"opentrn-trace 1\n" + struct.pack("<8xQ", len(neff)) + neff + description
    files = {"m/constants.pkl": b"", "m/byteorder": b"little", "m/data/0": bytes(48), "m/data/1": package}
    files["m/code/m.py"] = b"model : __torch__.torch.classes.neuron.Model"
    for strides in (1, 2), (3, 1):
        weights = module({b"w": tensor(b"0", 12, (2, 3), strides)})
        vendors = module({b"model": model, b"weights": weights})
        ours = module({b"model": tensor(b"1", len(package), (len(package),), (1,)), b"weights": weights})
        for root in vendors, ours, module({b"first": vendors, b"others": b"](" + ours + again + b"h\1e"}):
            members = {"m/data.pkl": b"\x80\2" + root + b".", **files}
            keep(target, joined(members))
            with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                for name, data in members.items():
                    archive.writestr(name, data)
            keep(target, file.getvalue())


def keep_programs(scratch: Path) -> None:
    """A small NEFF in each kind of file that holds one."""
    (scratch / "small.hlo").write_text("ENTRY e { w = f32[2,3] parameter(0) ROOT n = f32[2,3] negate(w) }")
    neff = made(scratch / "out.neff", "compile", scratch / "small.hlo", "-o")
    keep_torchscript(neff, "programs")
    # Python's reader passes the NEFF on unread, so a real one would only draw mutations away.
    keep_torchscript(b"NEFF", "torchscript")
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
        for magic in b"opentrn executable 1\n", b"opentrn executable 2\n":
            keep("pjrt_options", magic + struct.pack("<Q", len(serialised)) + serialised + b"module")


def keep_bundles() -> None:
    """Each operation of each slot, beside `nop`s and with any operands, and a transfer."""
    sys.path.insert(0, str(ROOT / "tests/helpers"))
    import bundles  # type: ignore[import-not-found]

    for name, (size, mark) in bundles.FORMATS.items():
        slots = bundles.slots(name)
        nops = [bundles.scattered(operations["nop"][0], bits) for bits, operations in slots]
        for (bits, operations), nop in zip(slots, nops, strict=True):
            for word, fields in operations.values():
                word |= sum(bundles.scattered(random.randrange(2, 9), field) for _, field in fields)
                keep("bundles", (mark + sum(nops) - nop + bundles.scattered(word, bits)).to_bytes(size, "little"))

    def store(address: int, value: int) -> bytes:
        """Two `const16` each for a2 and a3, then `s32i.n a3, a2, 0`."""
        halves = [0x24, address >> 16, 0x24, address & 0xFFFF, 0x34, value >> 16, 0x34, value & 0xFFFF]
        return struct.pack("<" + "BH" * 4, *halves) + b"\x39\x02"

    ring = 0x8410_0000
    code = store(ring, 256) + store(ring + 8, 0x8000_0000) + store(ring + 16, 256) + store(ring + 24, 0x1010_0000)
    for queue, descriptor in (0x400_0000, ring), (0x400_1000, ring + 16):
        registers = {0x28: descriptor, 0x30: 1, 0x44: ring + 64, 0x38: 1}
        code += b"".join(store(queue + offset, value) for offset, value in registers.items())
    keep("bundles", code)


def main(scratch: Path) -> None:
    random.seed(0)
    keep_tensors()
    keep_programs(scratch)
    keep_handshakes()
    keep_pjrt_options()
    keep_templates(scratch)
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
            keep("routes", path.read_bytes())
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

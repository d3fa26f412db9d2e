"""NEFFs in every form that compilers write, and damaged ones."""

import gzip
import hashlib
import json
import random
import struct
import subprocess
import tarfile

import pytest
from harness import COMMAND, EXAMPLES, archive, members, opentrn, pack, with_header


@pytest.fixture(scope="module")
def neff(tmp_path_factory):
    path = tmp_path_factory.mktemp("neff") / "add.neff"
    opentrn("asm", EXAMPLES / "vector_add.tasm", "--output", path)
    return path


def edited(neff, name, change):
    files = members(neff)
    manifest = json.loads(files[name])
    change(manifest)
    return pack({**files, name: json.dumps(manifest).encode()}.items())


def listing(tmp_path, content):
    (tmp_path / "x.neff").write_bytes(content)
    return [line for line in opentrn("disasm", tmp_path / "x.neff").stdout.splitlines() if line]


def refusal(tmp_path, content, status=2):
    (tmp_path / "x.neff").write_bytes(content)
    done = opentrn("run", tmp_path / "x.neff", "--random-inputs", "--outputs", tmp_path / "out.npz", status=status)
    assert [path.name for path in tmp_path.iterdir()] == ["x.neff"]
    assert done.stderr.startswith(f"error: {tmp_path / 'x.neff'}: ")
    return done.stderr


def test_we_write_the_vendors_header(neff, tmp_path):
    file = neff.read_bytes()
    assert struct.unpack_from("<3Q", file) == (2, 1024, len(file) - 1024)
    assert file[0xAC:0xBC] == hashlib.md5(file[1024:]).digest()
    opentrn("asm", EXAMPLES / "vector_add.tasm", "--output", tmp_path / "again.neff")
    assert (tmp_path / "again.neff").read_bytes() == file


def test_every_container_form_is_the_same_program(neff, tmp_path):
    files = list(members(neff).items())
    tar = archive(files)
    padded = gzip.compress(tar).ljust(10240, b"\0")
    words_reversed = struct.pack(">4I", *struct.unpack("<4I", hashlib.md5(padded).digest()))
    forms = [
        with_header(padded),
        with_header(padded, words_reversed),
        with_header(padded, bytes(16)),
        with_header(tar, hashlib.sha256(tar).digest(), package_version=1),
        pack(reversed(files)),
        pack((f"./{name}", data) for name, data in files),
        pack((name.replace("/SP.", "/SP0."), data.replace(b'"SP.', b'"SP0.')) for name, data in files),
    ]
    expected = listing(tmp_path, neff.read_bytes())
    for form in forms:
        assert listing(tmp_path, form) == expected


def test_an_output_listed_twice_is_one_output(neff, tmp_path):
    def repeat(graph):
        graph["nodes"][-1]["output_names"] *= 2
        graph["metadata"]["signatures"]["default"]["inputs"] = None
        for key in ("dltype", "shape"):
            graph["attrs"][key][1].append(graph["attrs"][key][1][-1])

    assert listing(tmp_path, edited(neff, "neff.json", repeat)) == listing(tmp_path, neff.read_bytes())


@pytest.mark.parametrize(
    ("length", "message"), [(0, "empty"), (7, "not a NEFF"), (500, "truncated"), (1024, "truncated"), (-1, "truncated")]
)
def test_truncated(neff, tmp_path, length, message):
    assert message in refusal(tmp_path, neff.read_bytes()[:length])


def test_corrupted(neff, tmp_path):
    file = bytearray(neff.read_bytes())
    file[1300] ^= 1
    assert "does not match the digest" in refusal(tmp_path, file)
    assert "corrupted" in refusal(tmp_path, with_header(bytes(file[1024:])))
    assert "corrupted" in refusal(tmp_path, with_header(bytes(file[1024:1200])))
    assert "git lfs pull" in refusal(tmp_path, b"version https://git-lfs.github.com/spec/v1\n")


def test_gzip_bombs(tmp_path):
    huge = tarfile.TarInfo("neff.json")
    huge.size = 1 << 32
    assert "would unpack to more than" in refusal(tmp_path, with_header(gzip.compress(huge.tobuf() + bytes(1 << 20))))
    # Nothing announces this one: the zeros follow the end of the archive.
    assert "would unpack to more than" in refusal(tmp_path, with_header(gzip.compress(bytes(800 << 20), 1)))


@pytest.mark.parametrize("name", ["../x", "/x", "sg00/../../x", "..\\x"])
def test_a_member_outside_the_package(neff, tmp_path, name):
    assert "not a path inside" in refusal(tmp_path, pack([*members(neff).items(), (name, b"x")]))


def test_repeated_missing_and_broken_members(neff, tmp_path):
    files = members(neff)
    assert 'two members are named "sg00/SP.bin"' in refusal(tmp_path, pack([*files.items(), ("sg00/SP.bin", b"")]))
    assert "middle of an instruction" in refusal(tmp_path, pack({**files, "sg00/SP.bin": bytes(65)}.items()))
    deep = b'{"x":' + b"[" * 100_000
    assert "recursion limit" in refusal(tmp_path, pack({**files, "sg00/def.json": deep}.items()))
    del files["sg00/DVE.bin"]
    assert '"sg00/DVE.bin" is missing' in refusal(tmp_path, pack(files.items()))


def descriptor(engine):
    return engine["dma"][0]["desc"][0]


@pytest.mark.parametrize(
    ("name", "change", "status", "message"),
    [
        ("neff.json", lambda g: g["attrs"]["shape"][1][0].extend([1 << 40] * 2), 2, "past the limit"),
        ("neff.json", lambda g: g["attrs"]["shape"][1][0].append(-1), 2, "neff.json"),
        ("neff.json", lambda g: g["attrs"]["shape"][1].pop(), 2, "no type or shape"),
        ("sg00/def.json", lambda d: d["var"]["a"].update(size=1 << 62), 2, "past the limit"),
        ("sg00/def.json", lambda d: d["var"]["a"].update(size=4), 2, "its type and shape make 262144"),
        ("sg00/SP.json", lambda e: descriptor(e).update(from_sizes=[1 << 40, 1 << 40]), 2, "past the limit"),
        ("sg00/SP.json", lambda e: descriptor(e).update(to="nowhere"), 2, '"nowhere" is not declared'),
        ("kelf-0.json", lambda k: k.update(target="future"), 3, 'the chip "future" is not supported'),
        ("sg00/def.json", lambda d: d["var"]["a"].update(type="sharded"), 3, '"sharded" is not supported'),
        ("sg00/SP.json", lambda e: descriptor(e).update(op="xor"), 3, '"xor" is not supported'),
        ("sg00/SP.json", lambda e: descriptor(e).update(constant=1), 3, '"constant" is not supported'),
        ("sg00/SP.json", lambda e: e["dma"][0].update(remote_semaphores=[1]), 3, "is not supported"),
    ],
)
def test_absurd_and_unknown_declarations(neff, tmp_path, name, change, status, message):
    assert message in refusal(tmp_path, edited(neff, name, change), status)


def test_random_damage_never_panics(neff, tmp_path):
    files, rng = members(neff), random.Random(1)
    for _ in range(300):
        name = rng.choice(["neff.json", "sg00/def.json", "sg00/SP.json", "sg00/SP.bin", "sg00/DVE.bin"])
        data = bytearray(files[name])
        if name.endswith(".bin"):
            data[rng.randrange(len(data))] = rng.randrange(256)
        else:
            at = rng.choice([at for at, byte in enumerate(data) if chr(byte).isdigit()])
            data[at : at + 1] = rng.choice([b"0", b"7", b"-1", b"99999", b"4294967295"])
        (tmp_path / "x.neff").write_bytes(pack({**files, name: bytes(data)}.items()))
        done = subprocess.run(
            [*COMMAND, "run", tmp_path / "x.neff", "--random-inputs"], capture_output=True, timeout=60
        )
        assert done.returncode in (0, 1, 2, 3), (name, bytes(data), done.stderr)

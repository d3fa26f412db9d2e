"""Saved modules that are damaged, as `torch.jit.load` reads them."""

import io
import struct
import zipfile

import opentrn
import pytest

torch = pytest.importorskip("torch")

from opentrn._torch.tracing import package, vendor  # noqa: E402

MODEL = b"c__torch__.torch.classes.neuron\nModel\n)\x81"


def archive(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as made:
        for name, data in members.items():
            made.writestr(zipfile.ZipInfo(name), data, compression)
    return file.getvalue()


def with_description(description):
    state = b"".join(b"X" + struct.pack("<I", len(text)) + text for text in (b"NEFF", description))
    return {"m/data.pkl": b"\x80\2" + MODEL + state + b"\x86b."}


SOUND = with_description(b"\n\3\n\1x")
DAMAGED = {
    "a member with no name": archive({"": b"", **SOUND}),
    "members before the file's start": archive(SOUND)[8:],
    "another compression": archive(SOUND, zipfile.ZIP_LZMA),
    "a number in place of a name": archive(with_description(b"\n\2\x08\1")),
    "a huge length": archive(with_description(b"\n" + b"\xff" * 9 + b"\1")),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_of_the_vendors_is_named(tmp_path, damage):
    (path := tmp_path / "model.pt").write_bytes(DAMAGED[damage])
    with pytest.raises(opentrn.InputError, match=r"model\.pt: the file is truncated or corrupted"):
        vendor.converted(path)


def test_a_file_that_unpacks_to_too_much_is_refused_unread(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as made:
        made.writestr("m/data/0", b"0")
        made.getinfo("m/data/0").file_size = 1 << 30
    with pytest.raises(opentrn.InputError, match=r"model\.pt: it unpacks to 1073741824 bytes, and the limit"):
        vendor.converted(path)


def test_each_flipped_byte_is_harmless_or_named(tmp_path):
    whole = archive(SOUND, zipfile.ZIP_DEFLATED)
    path = tmp_path / "model.pt"
    refused = 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            vendor.converted(path)
        except opentrn.InputError:
            refused += 1
    assert len(whole) // 2 < refused < len(whole)


def test_a_description_that_is_nested_too_deeply():
    data = b"opentrn-trace 1\n" + bytes(16) + b"[" * 100_000
    with pytest.raises(opentrn.InputError, match="corrupted"):
        package.unpack(torch.frombuffer(bytearray(data), dtype=torch.uint8))

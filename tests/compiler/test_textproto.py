"""HLO in protobuf's text format."""

import gzip
import re

import numpy as np
import opentrn
import pytest
from harness import EXAMPLES, ROOT

TEXT = (EXAMPLES / "scale.textproto").read_text()
X = np.array([3, 5, 7], np.float32)
FACTORS = "f32s: 0.5\n      f32s: -2\n      f32s: 0.001"


@pytest.mark.parametrize(
    "file",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode("utf-8-sig"),
        gzip.compress(TEXT.encode()),
        " ".join(TEXT.splitlines()[1:]).encode(),
        f"hlo_module {{\n{TEXT}}}\nbuffer_assignment {{ logical_buffers {{ id: 1 }} }}".encode(),
        f"hlo {{ hlo_module {{\n{TEXT}}} }}".encode(),
        TEXT.replace(" {", ": <").replace("}", ">;").encode(),
        TEXT.replace(FACTORS, "f32s: [.5f, - 2., 1E-3], f32s: []").encode(),
        TEXT.replace('"multiply"', r"'\155u' # joined" + "\n" + r'"\x6c\u0074iply"').encode(),
        TEXT.replace("F32", "11").replace("id: 4", "id: 0x10", 1).replace("id: 4", "id: 020").encode(),
        TEXT.replace("id: 1\n", 'id: 1 newer { [type.googleapis.com/x.Y] { a: [{}, {b: "}"}] } }\n').encode(),
    ],
    ids=range(12),
)
def test_every_spelling_gives_the_same_program(file):
    assert (opentrn.load(file).run([X])["output0"] == X * np.array([0.5, -2, 0.001], np.float32)).all()


def test_infinities_and_packed_bytes():
    model = opentrn.compile(TEXT.replace(FACTORS, "f32s: inf f32s: -inf f32s: nan"))
    np.testing.assert_array_equal(model.run([X])["output0"], [np.inf, -np.inf, np.nan])
    model = opentrn.compile(TEXT.replace("F32", "F16").replace(FACTORS, r'f16s: "\000<\000\300\"D"'))
    factors = np.frombuffer(b'\0<\0\xc0"D', np.float16)
    assert (model.run([X.astype(np.float16)])["output0"] == X.astype(np.float16) * factors).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:-30], "the file ends"),
        (TEXT.replace("operand_ids: 2", "operand_id: 2"), "line 46 of the textproto: there is no field `operand_id`"),
        (TEXT.replace("F32", "FLOAT"), "`element_type` cannot be FLOAT"),
        (TEXT.replace("id: 3", "id: 99999999999999999999"), "`id` cannot be"),
        (TEXT.replace('"x"', '"x'), "line 7 of the textproto: expected the end of a string"),
        (TEXT.replace('"x"', r'"\é"'), "bad escape"),
        (TEXT + "a {" * 100_000, "limit of 100"),
    ],
    ids=range(7),
)
def test_a_fault_is_named(text, message):
    with pytest.raises(opentrn.InputError, match=message):
        opentrn.compile(text)


def test_every_field_that_is_read_has_a_name():
    """Or else a textproto would lose it silently."""
    source = ROOT / "crates/hlo/src/read"
    declared = (source / "messages.rs").read_text()
    named = (source / "textproto/schema.rs").read_text()
    for message, table in [("ModuleProto", "MODULE"), ("InstructionProto", "INSTRUCTION"), ("LiteralProto", "LITERAL")]:
        tags = re.findall(r'"(\d{1,3})" ', re.search(rf"^    {message} {{(.*?)^    }}", declared, re.S | re.M)[1])
        rows = re.search(rf"static {table}:.*?\n(.*?)^];", named, re.S | re.M)[1]
        assert tags and set(tags) <= set(re.findall(r'^    \(\s*"\w+",\s+(\d+),', rows, re.M))

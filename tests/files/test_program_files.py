"""Programs as people have them: inside other files, in caches, compressed and from pipes."""

import gzip
import hashlib
import json
import lzma
import struct
import subprocess
import zipfile

import numpy as np
import opentrn as package
import pytest
from harness import COMMAND, CORPUS, archive, members, opentrn, with_header
from safetensors.numpy import load_file, save_file

GRAPH = """HloModule m
ENTRY e {
  x = f32[2,3] parameter(0)
  w = f32[2,3] parameter(1)
  d = f32[2,3] subtract(x, w)
  ROOT t = (f32[2,3]) tuple(d)
}"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = 10 * X[::-1] + 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"input0": X, "input1": W}, "in.safetensors")
    save_file({"input0": X}, "x.safetensors")
    return tmp_path


@pytest.fixture
def neff():
    return package.compile(GRAPH).neff


def result(program, inputs="in.safetensors"):
    opentrn("run", program, "--inputs", inputs, "--outputs", "out.safetensors")
    return load_file("out.safetensors")["output0"]


def refusal(*arguments, status=2):
    return opentrn(*arguments, status=status).stderr


def proto(text):
    return pytest.importorskip("jaxlib._hlo").hlo_module_from_text(text).as_serialized_hlo_module_proto()


def field(tag, content):
    """A field of a protocol buffer, of fewer than 128 bytes."""
    return bytes([tag << 3 | 2, len(content)]) + content


def description(*keys):
    return b"".join(field(1, field(1, b"input%d" % n) + field(6, key)) for n, key in enumerate(keys))


def test_a_digest_padded_with_ascii_zeros(folder, neff):
    (folder / "m.neff").write_bytes(neff)
    payload = gzip.compress(archive(members(folder / "m.neff").items()))
    (folder / "m.neff").write_bytes(with_header(payload, hashlib.md5(payload).digest() + b"0" * 16))
    assert (result("m.neff") == X - W).all()
    (folder / "m.neff").write_bytes(with_header(payload, b"1" * 16 + b"0" * 16))
    assert "corrupted" in refusal("inspect", "m.neff")


# TorchScript files, written opcode by opcode as PyTorch's C++ pickler does.


def text(content):
    return b"X" + struct.pack("<I", len(content)) + content


def group(*items):
    return b"(" + b"".join(items) + b"t"


def module(**attributes):
    pairs = b"".join(text(name.encode()) + value for name, value in attributes.items())
    return b"c__torch__\nModule\n)\x81}(" + text(b"training") + b"\x88" + pairs + b"ub"


def neuron_model(neff, keys=(b"", b"")):
    return b"c__torch__.torch.classes.neuron\nModel\n)\x81" + group(text(neff), text(description(*keys))) + b"b"


def tensor(stored, offset, shape, strides):
    def counts(numbers):
        return [b"K" + bytes([number]) for number in numbers]

    storage = group(text(b"storage"), b"ctorch\nFloatStorage\n", text(b"0"), text(b"cpu"), *counts([stored])) + b"Q"
    arguments = group(storage, *counts([offset]), group(*counts(shape)), group(*counts(strides)), b"\x89")
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + b"R"


def save_script(pickled, storage=b"", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("model.pt", "w", compression) as file:
        file.writestr("model/data.pkl", b"\x80\x02" + pickled + b".")
        file.writestr("model/constants.pkl", b"\x80\x02).")
        file.writestr("model/data/0", storage)
    return "model.pt"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_torchscript(folder, neff, compression):
    script = save_script(module(model=neuron_model(neff)), compression=compression)
    assert (result(script) == X - W).all()
    for command in "inspect", "check", "profile", "disasm":
        opentrn(command, script)
    opentrn("debug", script, "-x", "continue")
    opentrn("compile", script, "-o", "inner.neff")
    assert (folder / "inner.neff").read_bytes() == neff
    assert (package.load((folder / script).read_bytes()).run([X, W])["output0"] == X - W).all()
    with pytest.warns(UserWarning, match="compiled already"):
        assert package.compile(script).neff == neff


@pytest.mark.parametrize("key", [b"layer.weight", b""])
@pytest.mark.parametrize(
    ("storage", "offset", "strides"), [(W, 0, (3, 1)), (W.T, 0, (1, 2)), (np.vstack([X, W]), 6, (3, 1))]
)
def test_weights_kept_beside_the_neff(folder, neff, key, storage, offset, strides):
    weights = module(**{"layer->weight": tensor(storage.size, offset, (2, 3), strides)})
    script = save_script(module(model=neuron_model(neff, (b"", key)), weights=weights), storage.tobytes())
    assert (result(script, "x.safetensors") == X - W).all()
    assert (package.load(script).run([X])["output0"] == X - W).all()
    opentrn("compile", script, "-o", "whole.neff")
    assert (result("whole.neff", "x.safetensors") == X - W).all()
    (folder / "g.hlo").write_text(GRAPH)
    opentrn("verify", script, "--hlo", "g.hlo")


@pytest.mark.parametrize(
    ("weight", "message"),
    [(tensor(6, 0, (2, 2), (2, 1)), "has 16 bytes, but the NEFF takes 24"), (tensor(6, 1, (2, 3), (1, 2)), "plain")],
)
def test_a_weight_that_does_not_fit(neff, weight, message):
    script = save_script(module(model=neuron_model(neff), weights=module(w=weight)), W.tobytes())
    assert message in refusal("inspect", script)


def test_several_neffs_in_one_file(neff):
    other = package.compile(GRAPH.replace("subtract", "add")).neff
    script = save_script(module(prefill=module(model=neuron_model(neff)), decode=module(model=neuron_model(other))))
    listing = refusal("inspect", script)
    assert "#0  prefill.model" in listing and "#1  decode.model" in listing
    assert (result(f"{script}#0") == X - W).all() and (result(f"{script}#1") == X + W).all()
    assert "holds 2 NEFFs" in refusal("inspect", f"{script}#2")
    assert "also an input" in refusal("compile", f"{script}#1", "-o", script)


def test_a_pickle_is_never_executed(folder, neff):
    call = b"cos\nmkdir\n" + group(text(b"made")) + b"R"
    assert (result(save_script(module(hook=call, model=neuron_model(neff)))) == X - W).all()
    assert not (folder / "made").exists()


def test_torchscript_files_that_cannot_be_run(folder, neff):
    assert "holds no NEFF" in refusal("inspect", save_script(module()))
    assert "holds no NEFF" in refusal("inspect", save_script(b"]q\0h\0a" + b"\x85" * 100_000))
    assert "pickle cannot be read" in refusal("inspect", save_script(b"h\7"))
    whole = (folder / save_script(module(model=neuron_model(neff)))).read_bytes()
    for damaged in whole[:-40], whole[:2000] + b"?" + whole[2001:]:
        (folder / "model.pt").write_bytes(damaged)
        assert "corrupted" in refusal("inspect", "model.pt")


def wrapped(neff, shape="f32[3,2]", step="transpose(p), dimensions={1,0}", inner="f32[2,3]"):
    config = "".join(f"\\{byte:03o}" for byte in neff)
    return proto(f"""HloModule m
        weight {{ p = {shape} parameter(0)  ROOT t = {inner} {step} }}
        ENTRY e {{
          x = {inner} parameter(0)
          w = {shape} parameter(1)
          t = {inner} call(w), to_apply=weight
          ROOT r = ({inner}) custom-call(x, t), custom_call_target="AwsNeuronNeff", backend_config="{config}"
        }}""")


def test_a_wrapped_neff_takes_weights_in_either_order(folder, neff):
    (folder / "wrapped_neff.hlo").write_bytes(wrapped(neff))
    save_file({"input0": X, "input1": W.T.copy()}, "checkpoint.safetensors")
    for inputs in "in.safetensors", "checkpoint.safetensors":
        assert (result("wrapped_neff.hlo", inputs) == X - W).all()
    assert "transposed" in opentrn("compile", "wrapped_neff.hlo", "-o", "inner.neff").stderr
    assert (folder / "inner.neff").read_bytes() == neff


def test_verify_follows_a_wrapper(folder, neff):
    (folder / "wrapped_neff.hlo").write_bytes(wrapped(neff))
    transposing = "v = f32[3,2] parameter(1)\n  w = f32[2,3] transpose(v), dimensions={1,0}"
    (folder / "g.hlo").write_text(GRAPH.replace("w = f32[2,3] parameter(1)", transposing))
    opentrn("verify", "wrapped_neff.hlo")


def test_a_square_weight_is_not_ambiguous(folder):
    neff = package.compile(GRAPH.replace("2,3", "2,2")).neff
    (folder / "wrapped_neff.hlo").write_bytes(wrapped(neff, "f32[2,2]", inner="f32[2,2]"))
    x, w = X[:, :2].copy(), W[:, :2].copy()
    for given, meant in (w, w.T), (w[None], w):
        save_file({"input0": x, "input1": given}, "in.safetensors")
        assert (result("wrapped_neff.hlo") == x - meant).all()


def test_a_wrapper_that_computes_is_not_ignored(folder, neff):
    (folder / "wrapped_neff.hlo").write_bytes(wrapped(neff, "f32[2,3]", "negate(p)"))
    assert "computes around" in refusal("inspect", "wrapped_neff.hlo", status=3)


@pytest.mark.parametrize(
    ("program", "graph"),
    [
        ("model.neff", "model.hlo_module.pb"),
        ("model.neff", "model.hlo.pb"),
        ("graph.neff", "model/graph.hlo"),
        ("model.MODULE_1+a.neff", "model.MODULE_1+a.hlo_module.pb"),
    ],
)
def test_a_compile_cache(folder, neff, program, graph):
    entry = folder / "cache/neuronxcc-2.24.0+1/MODULE_1+a"
    (entry / "model").mkdir(parents=True)
    (entry / "compile_flags.json").write_text(json.dumps(["--target=trn2"]))
    (entry / graph).write_bytes(proto(GRAPH))
    (entry / program).write_bytes(neff)
    for named in entry, "cache", entry / program:
        assert (result(named) == X - W).all()
        opentrn("verify", named)
    opentrn("compile", entry, "-o", "ours.neff")
    assert (result("ours.neff") == X - W).all()
    assert "also an input" in refusal("compile", entry, "-o", entry / graph)
    assert len(package.load(entry).inputs) == len(package.compile(entry).inputs) == 2

    (entry / graph).write_bytes(proto(GRAPH.replace("subtract", "add")))
    assert graph in refusal("verify", entry, status=1)
    (entry / graph).unlink()
    assert "--hlo" in refusal("verify", entry)
    (folder / "cache/other.neff").write_bytes(neff)
    (folder / "cache/second.neff").write_bytes(neff)
    assert "holds 2 programs" in refusal("inspect", "cache")


def test_built_in_weights_are_not_taken_for_a_mismatch(folder):
    (folder / "model").mkdir()
    (folder / "model/graph.hlo").write_text(GRAPH)
    (folder / "model/metadata.json").write_text(json.dumps({"weights": {"1": "weights/1.npy"}}))
    package.compile(GRAPH.replace("parameter(1)", "constant({{1,2,3},{4,5,6}})")).save("graph.neff")
    assert "inline_weights_to_neff" in refusal("verify", ".", status=3)


def test_a_working_folder_gives_the_checkpoint_s_names_and_order(folder, neff):
    work = folder / "_tp0_bk0"
    work.mkdir()
    (work / "model.MODULE_1.neff").write_bytes(neff)
    (work / "wrapped_neff.hlo").write_bytes(wrapped(neff))
    (work / "metaneff.pb").write_bytes(description(b"", b"mlp.weight"))
    save_file({"input0": X, "mlp.weight": W.T.copy()}, "checkpoint.safetensors")
    assert (result(work, "checkpoint.safetensors") == X - W).all()
    for read in work.iterdir():
        assert "also an input" in refusal("run", work, "--random-inputs", "--report", read)
        with pytest.raises(package.InputError, match="also an input"):
            package.load(work).profile().save_html(read)


def test_a_folder_s_gzipped_neff_is_preferred_to_its_graph(folder, neff):
    (folder / "model.neff.gz").write_bytes(gzip.compress(neff))
    (folder / "model.hlo.gz").write_bytes(gzip.compress(GRAPH.replace("subtract", "add").encode()))
    assert (result(".") == X - W).all()
    assert "do not match" in refusal("verify", ".", status=1)


def test_an_archive_is_named(folder, neff):
    (folder / "cache.tar.gz").write_bytes(gzip.compress(archive([("MODULE_1/model.hlo", GRAPH.encode())])))
    (folder / "model.neff.xz").write_bytes(lzma.compress(neff))
    assert "a tar archive; unpack it" in refusal("inspect", "cache.tar.gz")
    assert "an xz file; unpack it" in refusal("inspect", "model.neff.xz")


def forms(neff):
    return {"neff": neff, "text": GRAPH.encode(), "proto": proto(GRAPH), "wrapped": wrapped(neff)}


@pytest.mark.parametrize("form", ["neff", "text", "proto", "wrapped"])
def test_gzipped(folder, neff, form):
    packed = gzip.compress(forms(neff)[form])
    (folder / "program.gz").write_bytes(packed)
    assert (result("program.gz") == X - W).all()
    assert (package.load(packed).run([X, W])["output0"] == X - W).all()
    (folder / "program.gz").write_bytes(packed[:-9])
    assert "truncated" in refusal("inspect", "program.gz")


def piped(content, *arguments):
    done = subprocess.run([*COMMAND, *arguments], input=content, capture_output=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["-", "/dev/stdin", "/dev/fd/0"])
def test_from_a_pipe(folder, neff, name):
    for content in *forms(neff).values(), gzip.compress(GRAPH.encode()):
        piped(content, "run", name, "--inputs", "in.safetensors", "--outputs", "out.safetensors")
        assert (load_file("out.safetensors")["output0"] == X - W).all()
    for command in "inspect", "check", "profile", "disasm":
        assert piped(neff, command, name)
    piped(GRAPH.encode(), "compile", name, "-o", "m.neff")
    piped(GRAPH.encode(), "verify", "m.neff", "--hlo", name)
    piped(b"opentrn-asm 1\ntarget trn2\n", "asm", name, "-o", "empty.neff")


def test_the_file_behind_standard_input_is_not_overwritten(folder):
    (folder / "g.hlo").write_text(GRAPH)
    with open("g.hlo") as file:
        command = [*COMMAND, "compile", "-", "-o", "g.hlo"]
        done = subprocess.run(command, stdin=file, capture_output=True, text=True, timeout=60, check=False)
    assert "also an input" in done.stderr and (folder / "g.hlo").read_text() == GRAPH


@pytest.mark.parametrize("name", ["model.neff", "model.hlo", "model.pt", "program.tasm"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 100\n")
    for arguments in ["run", name], ["run", "."], ["compile", name, "-o", "x.neff"], ["verify", name]:
        assert "git lfs pull" in refusal(*arguments)


@pytest.mark.parametrize(("case", "chip", "inputs"), [("93f0a0359918", "trn1", 3), ("0a7ea64c0526", "trn3", 5)])
def test_the_vendor_s_torchscript_and_wrapped_files(case, chip, inputs):
    path = CORPUS / "models" / f"{case}.neff"
    if not path.exists():
        pytest.skip(f"there is no {path}")
    overview = json.loads(opentrn("inspect", path, "--json").stdout)
    assert chip in overview.values() and len(overview["inputs"]) == inputs

"""Each kind of bad file gets a short error that names its cause, and leaves the output file alone."""

import re
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model

LONGEST_MESSAGE = 400
PROGRAM = (Path(__file__).parent.parent / "runtime" / "version-1.swx").read_bytes()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1280\n"
MLIR = """!t = tensor<2xf32, #sw.strides<[1]>>
func.func @main(%x: !t {sw.name = "x"}, %z: !t {sw.name = "z"}) -> !t {
  %y = "sw.scan"(%x) {axis = 0, kind = "sum"} : (!t) -> !t
  return %y : !t
}"""


def model(nodes="y = MatMul(x, w)", **weight):
    made = parse_model(f"(float[2, 20] x) => (float[] y) {{ {nodes} }}", initializers={"w": normal(20, 16)})
    made.graph.initializer[0].MergeFrom(onnx.TensorProto(**weight))
    return made.SerializeToString()


def external(location):
    entry = onnx.StringStringEntryProto(key="location", value=location)
    return model(raw_data=b"", data_location=onnx.TensorProto.EXTERNAL, external_data=[entry])


def mlir(old, new):
    return MLIR.replace(old, new).encode()


MISTAKES = {
    "empty": (b"", "is empty"),
    "web page": (b"\n<!DOCTYPE html>\n<html></html>", "is a web page"),
    "pointer": (LFS_POINTER, "is a Git LFS pointer"),
    "checkpoint": (b"PK\x03\x04" + bytes(2000), "is a zip archive"),
}
BAD = {
    **{
        f"{name}{end}": case for name, case in MISTAKES.items() for end in (".onnx", ".json", ".mlir", ".swx")
    },
    "cut.onnx": (model()[:1200], "cut short"),
    "program.onnx": (PROGRAM, "is a compiled program"),
    "syntax.onnxtxt": (b"g (float[2] x) => (y) {\n y = Neg(x }", "line: 2"),
    "syntax.textproto": (b"graph {\n nodes {} }", '"nodes"'),
    "config.json": (b'{"hidden_size": 384}', "hidden_size"),
    "bytes.onnx": (model("y = Relu(x)").replace(b"Relu", b"Re\xffu"), "is not UTF-8"),
    "cycle.onnx": (model("a = Neg(y) y = Neg(a)"), "has a cycle"),
    "undefined.onnx": (model("y = Neg(ghost)"), '"ghost"'),
    "gap.onnx": (model('y = com.microsoft.QLinearConcat<axis = 0>(x, x, "", x, x)'), '"inputs" is missing'),
    "no output.onnx": (model("z = Neg(x)"), '"y"'),
    "rank.onnx": (model("y = Conv(x, w)"), "(Conv)"),
    "shape.onnx": (model("y = MatMul(w, x)"), "(20, 16) and (2, 20)"),
    "type.onnx": (model("i = Cast<to = 7>(x) y = Add(x, i)"), "is i64, but must be f32"),
    "attribute type.onnx": (model("y = Softmax<axis = 1.5>(x)"), '"axis" must be of type INT'),
    "attribute name.onnx": (model("y = Relu<alpha = 1.5>(x)"), '"alpha"'),
    "attribute value.onnx": (model("y = Softmax<axis = 5>(x)"), "axis 5 is out of range"),
    "vendor attribute.onnx": (model('y = com.microsoft.QuickGelu<alpha = "a">(x)'), "must be of type FLOAT"),
    "vendor input.onnx": (model("y = com.microsoft.FastGelu<bias = 1>(x)"), "must be of type TENSOR"),
    "short weights.onnx": (model(raw_data=bytes(8)), 'tensor "w"'),
    "long weights.onnx": (model(raw_data=bytes(2000)), "it has 2000 bytes of data"),
    "absent data.onnx": (external("absent"), "absent is missing"),
    "data pointer.onnx": (external("pointer"), "pointer is a Git LFS pointer"),
    "outside data.onnx": (external("../outside"), "outside the model's folder"),
    "cut.mlir": (MLIR[:120].encode(), "line 3"),
    "binary.mlir": (model(), "is not MLIR text"),
    "attribute.mlir": (mlir("axis = 0", "axis = 0 : i128"), 'line 3: attribute "axis"'),
    "bytes.mlir": (mlir("-> !t\n", '-> !t loc("\\FF")\n'), "line 3: the escapes"),
    "result.mlir": (mlir("return %y", "return %y#2147483647"), "line 4: no op has a result"),
    "huge.mlir": (mlir("axis = 0", f"axis = dense<1> : tensor<{1 << 62}x8xi8>"), "elements is too large"),
    "index.mlir": (mlir("axis = 0", "axis = array<index: 0>"), "line 3: an array's elements"),
    "alias.mlir": (b"!i = index\n" + mlir("axis = 0", "axis = array< // why\n !i: 0>"), "i64, not !i"),
    "deep.mlir": (mlir("axis = 0", "axis = " + "[" * 10**5), "line 3: brackets are nested"),
    "name.mlir": (mlir('"z"', "1"), "sw.name must be text"),
    "names.mlir": (mlir('"z"', '"x"'), '2 inputs are named "x"'),
    "cut.swx": (PROGRAM[:-9], "is damaged"),
    "flipped.swx": (PROGRAM[:-1] + bytes([PROGRAM[-1] ^ 1]), "checksum"),
    "as text.swx": (PROGRAM.replace(b"\r\n", b"\n"), "copied as text"),
    "newer.swx": (PROGRAM[:8] + struct.pack("<I", 99) + PROGRAM[12:], "format version 99"),
}


def test_running_out_of_memory(monkeypatch):
    monkeypatch.setattr("stridewise.api.assemble", lambda *_: np.empty(1 << 60, np.uint8))
    Path("m.mlir").write_text(MLIR)
    with pytest.raises(sw.Error, match="not enough memory"):
        sw.compile("m.mlir")


def test_an_output_name_that_npz_cannot_hold(stridewise):
    Path("m.onnx").write_bytes(model("y = Identity(x)").replace(b"\x01y", b"\x01\x00"))
    outcome = stridewise("run", "m.onnx", "-o", "out.npz")
    assert (outcome.status, Path("out.npz").exists()) == (1, False)
    assert "cannot hold" in outcome.err


@pytest.mark.parametrize(("old", "new"), [(b"NUMPY", b"numpy"), (b"20), }", b"20,  }"), (b"20)", b"99)")])
def test_a_damaged_array(stridewise, old, new):
    Path("m.onnx").write_bytes(model())
    np.save("x.npy", normal(2, 20))
    Path("x.npy").write_bytes(Path("x.npy").read_bytes().replace(old, new))
    outcome = stridewise("run", "m.onnx", "--input", "x=x.npy")
    assert outcome.status == 1
    assert '"x.npy" is not an array' in outcome.err


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file(stridewise, name):
    content, cause = BAD[name]
    path = Path("folder", name)
    path.parent.mkdir()
    path.write_bytes(content)
    Path("folder/pointer").write_bytes(LFS_POINTER)
    Path("outside").write_bytes(bytes(2000))
    Path("output").write_text("earlier")

    is_program = path.suffix == ".swx"
    with pytest.raises(sw.Error, match=re.escape(cause)) as refusal:
        sw.load(path) if is_program else sw.compile(path)
    assert len(str(refusal.value)) < LONGEST_MESSAGE
    # A session opens a compiled program, whatever its name.
    if path.suffix not in (".swx", ".mlir") and name != "program.onnx":
        with pytest.raises(sw.Error, match=re.escape(cause)):
            sw.InferenceSession(path).run(None, {"x": np.zeros((2, 20), np.float32)})
    for command in ["run"] if is_program else ["read", "compile", "run", "report"]:
        outcome = stridewise(command, path, "-o", "output")
        assert (outcome.status, outcome.out) == (1, "")
        assert cause in outcome.err.splitlines()[-1]
        assert Path("output").read_text() == "earlier"
    assert sorted(each.name for each in Path().iterdir()) == ["folder", "output", "outside"]

"""The sound files that the fuzzer starts from."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import stridewise as sw
from stridewise.cli.stages import IMPORTED, text_at
from stridewise.runtime import file_format
from stridewise.runtime.bundle import Bundle
from stridewise.sessions import saved
from stridewise.sessions.session import running_of

TESTS = Path(__file__).parent.parent
DOMAINS = {"ms": "com.microsoft", "ml": "ai.onnx.ml"}
# The one file of external data, which lies beside every mutant.
DATA_FILE = "weights.bin"
DATA = np.linspace(-1, 1, 1024, dtype=np.float32).tobytes()


def onnx_models() -> tuple[list[onnx.ModelProto], list[onnx.ModelProto]]:
    """Those that compile, and those that need a session."""
    text = Path(__file__).with_name("models.txt").read_text()
    compiled, others = (
        [_parsed(each) for each in re.sub(r"(?m)^#.*", "", part).strip().split("\n\n")]
        for part in re.split(r"# Only a session.*", text)
    )
    return [*compiled, _with_stored_weights()], others


def _parsed(text: str) -> onnx.ModelProto:
    opset, graph = re.fullmatch(r"(\d*)(.*)", text, re.DOTALL).groups()
    graph = re.sub(r"\b(ms|ml)\.", lambda match: f"{DOMAINS[match[1]]}.", graph)
    opsets = {"": opset or 21, "local": 1, "com.microsoft": 1, "ai.onnx.ml": 3}
    listed = ", ".join(f'"{name}": {version}' for name, version in opsets.items() if name in graph)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{listed}]> seed {graph}")
    for value in [value for value in model.graph.input if value.name.isupper()]:
        tensor = value.type.tensor_type
        shape = [dimension.dim_value for dimension in tensor.shape.dim]
        values = np.asarray(np.random.default_rng(0).uniform(1, 3, shape))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(dtype), value.name))
        model.graph.input.remove(value)
    return model


def _with_stored_weights() -> onnx.ModelProto:
    model = _parsed("(float[2,20] x) => (y) { a = MatMul(x, external) y = Add(a, sparse) }")
    external = model.graph.initializer.add(name="external", dims=[20, 16], data_type=onnx.TensorProto.FLOAT)
    external.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": DATA_FILE, "offset": "64", "length": "1280"}.items():
        external.external_data.add(key=key, value=value)
    values = numpy_helper.from_array(np.float32([1, 2]), "sparse")
    indices = numpy_helper.from_array(np.int64([[0, 1], [1, 3]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 16]))
    return model


def mlir_text(model: onnx.ModelProto | sw.Graph, fused: bool) -> str:
    return text_at("fused" if fused else IMPORTED, model, target="gfx942")


def ranged_graphs() -> list[sw.Graph]:
    n, m = sw.Dim("n", 1, 9), sw.Dim("the width", 0, 64, usual=8, multiple_of=4)
    weights = np.ones((8, 8), np.float32)

    def attend(g):
        x = g.input("x", (2, n, 8))
        return g.softmax(g.layernorm(x @ weights) @ g.transpose(x, (0, 2, 1))) @ x

    def convolve(g):
        y = g.conv(g.input("x", (n, 8, 3, m)), weights.reshape(8, 8, 1, 1), 2)
        return g.reshape(g.pool("max", y, (2, 2)), (n, -1))

    def rearrange(g):
        x, ids = g.input("x", (n, m)), g.input("ids", (n,), "i32")
        return g.concat([g.gather(x, ids, 0)[::-1], g.cumsum(x, 1)[1:] * n], 0)

    graphs = [sw.Graph() for _ in range(3)]
    for g, build in zip(graphs, (attend, convolve, rearrange)):
        g.output("y", build(g))
    return graphs


def saved_programs() -> list[bytes]:
    g = sw.Graph()
    x = g.input("x", (4, 8))
    g.output("y", g.softmax(x @ np.ones((8, 8), np.float32)))
    g.output("view", x[::2, None])
    attend, _, rearrange = ranged_graphs()
    wanted = (g, "gfx942"), (g, "sm_90"), (attend, "gfx942"), (rearrange, "gfx942,sm_90")
    bundles = (Bundle.of(*sw.compile(graph, target=target)._plans) for graph, target in wanted)
    return [
        (TESTS / "runtime" / "version-1.swx").read_bytes(),
        *map(file_format.to_bytes, bundles),
        _saved_session(),
    ]


def _saved_session() -> bytes:
    model = _parsed("(float[n,4] x, float[4] B) => (y) { a = Add(x, B) found = NonZero(a) y = Neg(found) }")
    session = sw.InferenceSession(model, target="gfx942", device="sim", dims={"n": (1, 9)})
    session.run(None, {"x": np.ones((2, 4), np.float32)})
    return file_format.to_bytes(saved.bundle_of(running_of(session)))

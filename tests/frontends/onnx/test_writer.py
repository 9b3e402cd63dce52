"""Forms that only Caffe or a rewrite makes. `test_operators` writes back whatever ONNX can say itself."""

import numpy as np
import pytest

from dlakit.executor import FUNCTIONS, Executor
from dlakit.frontends.onnx import read_onnx_bytes, write_onnx
from dlakit.graph import ops
from dlakit.graph.core import GraphBuilder, Layer, Node
from dlakit.graph.ops import Window
from dlakit.graph.parameters import Parameter
from support.onnx_models import assert_same_outputs, random_batches, reference_outputs

WIDE = Window((2, 3), (2, 2), (1, 1), (2, 0), (1, 3))
CASES = [
    *((ops.Function(name), {}) for name in FUNCTIONS),
    (ops.Function("power", (1.5, 0.5, 2.0)), {}),
    (ops.Function("exp", (0.5, -1.0)), {}),
    (ops.Function("log", (2.0, 1.0, 0.3)), {}),
    (ops.Function("silu", (1.7,)), {}),
    (ops.Function("threshold", (1.0,)), {}),
    (ops.Identity(), {}),
    (ops.FakeQuantize(0.1, 2, -8, 7), {}),
    (ops.Elementwise("add", (0.5,)), {}),
    (ops.Dense(5), {"weight": (5, 168), "bias": (5,)}),
    (ops.Dense(5, 2, True), {"weight": (42, 5)}),
    (ops.BatchNorm(), {"mean": (4,), "variance": (4,), "count": (1,)}),
    (ops.Scale(1), {"scale": (4, 7), "bias": (4, 7)}),
    (ops.Scale(0), {"bias": ()}),
    (ops.PRelu(), {"slope": ()}),
    (ops.ConvTranspose(3, Window((3, 3), (1, 2), (2, 1), (1, 0), (1, 1)), 1, (1, 2)), {"weight": (4, 3, 3, 3)}),
    (ops.Pool("max", Window((1, 1), (2, 2)), (0, 1)), {}),
    (ops.Pool("max", Window((8, 8), (2, 2)), (1, 2)), {}),
    (ops.Pool("average", WIDE), {}),
    (ops.Pool("average", WIDE, (1, 1), False), {}),
    (ops.Lrn(3, 0.5, 0.75, 1.0, False), {}),
    (ops.Lrn(4, 0.5, 0.75, 2.0), {}),
    (ops.TopK(1, 2, False, True), {}),
    (ops.Transpose((1, 0, 2, 3)), {}),
    (ops.Slice(((3, range(4, -1, -2)),)), {}),
]


@pytest.mark.parametrize(("op", "shapes"), CASES, ids=lambda value: str(value)[:60])
def test_onnxruntime_and_the_reader_compute_the_same(op, shapes):
    rng = np.random.default_rng(0)
    store = {role: rng.uniform(0.5, 2, shape).astype(np.float32) for role, shape in shapes.items()}
    builder = GraphBuilder({"in": (1, 4, 7, 6)})
    layer = Layer("a layer", "Custom")
    builder.add(Node(layer, op, ("in",), "middle", {role: Parameter(role, shape) for role, shape in shapes.items()}))
    builder.add(Node(layer, ops.Relu(), ("middle",), "out"))
    graph = builder.finish(["out"])
    batches = {"in": np.abs(random_batches(graph, 2)["in"]) * (-1 if op == ops.Function("neg") else 1) + 0.1}
    expected = Executor(graph, store).run(batches)
    assert expected["out"].any()

    data = write_onnx(graph, store)
    assert data == write_onnx(graph, store)
    assert_same_outputs(reference_outputs(data, batches), expected)
    copy, copied_store = read_onnx_bytes(data)
    assert_same_outputs(Executor(copy, copied_store).run(batches), expected)
    assert (copy.inputs, copy.outputs, {node.layer for node in copy.nodes}) == (("in",), ("out",), {layer})


def test_a_piece_may_start_where_axis_0_is_not_the_batch():
    builder = GraphBuilder({"left": (3, 2), "right": (1, 2)})
    builder.add(Node(Layer("sum", "Add"), ops.Elementwise("add"), ("left", "right"), "out"))
    graph, store = read_onnx_bytes(write_onnx(builder.finish(["out"]), {}))
    result = Executor(graph, store).run({"left": np.zeros((6, 2)), "right": np.array([[1, 2], [3, 4]])})
    assert result["out"].tolist() == [[1, 2]] * 3 + [[3, 4]] * 3

"""Works out, while a model is read, the nodes that do not depend on its data."""

import math
import warnings

import numpy as np
import onnx

from dlakit.base.arrays import Array
from dlakit.frontends.emitter import CannotRun
from dlakit.frontends.onnx.quantized import dequantize_constant, quantize_constant
from dlakit.frontends.onnx.site import Site

READS_ONLY_SHAPE = {"Shape", "Size"}
NEVER_CONSTANT = {
    "Bernoulli", "If", "Loop", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
    "Scan",
}  # fmt: skip


def fold(site: Site) -> list[Array]:
    """The values of the node's outputs."""
    match site.node.op_type:
        case "Shape":
            return [np.array(site.shape[site.get("start") : site.get("end")], np.int64)]
        case "Size":
            return [np.array(math.prod(site.shape), np.int64)]
        case "Constant" if "value" in site.attributes:
            return [site.get("value")]
        case "Identity":
            return [site.value(0)]
        case "QuantizeLinear":
            return [quantize_constant(site)]
        case "DequantizeLinear":
            return [dequantize_constant(site)]
    return _by_reference(site)


def _by_reference(site: Site) -> list[Array]:
    # It takes a while to import, and most models never need it.
    from onnx.reference import ReferenceEvaluator

    inputs = {name: site.scope.constants[name] for name in site.node.input if name}
    graph = onnx.GraphProto(
        node=[site.node],
        input=[onnx.ValueInfoProto(name=name) for name in inputs],
        output=[onnx.ValueInfoProto(name=name) for name in site.node.output],
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": site.scope.opset}).run(None, inputs)
        return [np.asarray(result) for result in results]
    except Exception as error:  # The evaluator has no error type of its own.
        reason = str(error.__cause__ or error).partition("\n")[0][:200].rstrip(".")
        raise CannotRun(f"its constant result cannot be worked out: {reason}") from None

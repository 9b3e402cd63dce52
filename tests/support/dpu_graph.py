"""An xmodel's DPU subgraphs evaluated from their operators, in whole numbers. It never looks at an instruction."""

import math

import numpy as np

from dlakit.dpu.xir import parse


def evaluate_subgraph(data, name, inputs):
    """int8 tensors by name, from int8 tensors by name."""
    operators, root = parse(data)
    (part,) = (child for child in root.children if child.name == name)
    memory = part.attributes["reg_id_to_parameter_value"]
    done = {}

    def point(op):
        return op.tensor_attributes["fix_point"]

    def value(op):
        if op.name not in done:
            done[op.name] = inputs[op.tensor] if op.tensor in inputs else compute(op).astype(np.int8)
            assert done[op.name].shape == op.shape, op.name
        return done[op.name]

    def compute(op):
        a, sources = op.attributes, [operators[source] for source in op.sources]
        if op.kind == "const-fix":
            place = op.tensor_attributes
            stored = np.frombuffer(memory[f"REG_{place['reg_id']}"], np.int8, math.prod(op.shape), place["ddr_addr"])
            return stored.reshape(op.shape)
        x, grown = value(sources[0]), point(op) - point(sources[0])
        match op.kind:
            case "upload" | "download" | "reshape-fix":
                return rescale(x, grown).reshape(op.shape)
            case "concat-fix":
                return np.concatenate([rescale(value(s), point(op) - point(s)) for s in sources], a["axis"])
            case "eltwise-fix":
                assert (a["type"], a["nonlinear"], len(sources)) == ("ADD", "NONE", 1)
                return rescale(x, grown)
            case "hard-sigmoid-fix":
                return rescale(np.maximum((x.astype(int) + (3 << a["hsigmoid_in"])) * 2731, 0), -a["shift_hsigmoid"])
            case "pool-fix":
                assert a["type"] == "MAX"
                return rescale(np.maximum.reduce([tap for _, tap in taps(x, op, -128)]), grown)
        weights, bias = sources[1:]
        sums = {"conv2d-fix": convolve, "transposed-conv2d-fix": convolve_transposed}[op.kind](x, value(weights), op)
        fine = point(sources[0]) + point(weights) + 1
        # A bias that is finer than this was already shifted to it by the compiler.
        total = 2 * sums + (value(bias).astype(np.int32) << max(fine - point(bias), 0))
        return np.maximum(rescale(total, point(op) - fine), {"NONE": -128, "RELU": 0}[a["nonlinear"]])

    return {op.tensor: value(op) for op in map(operators.get, part.operators()) if op.kind == "download"}


def rescale(x, exponent):
    """x * 2**exponent, rounded half up and saturated."""
    x = x.astype(np.promote_types(x.dtype, np.int32), copy=False)
    return np.clip(x << exponent if exponent >= 0 else (x + (1 << -exponent - 1)) >> -exponent, -128, 127)


def taps(x, op, padding):
    """For each place in the kernel, the input that every window has there."""
    a, (_, height, width, _) = op.attributes, op.shape
    (kernel_w, kernel_h), (stride_w, stride_h), (left, _, top, _) = a["kernel"], a["stride"], a["pad"]
    gap_w, gap_h = a.get("dilation", (1, 1))
    x = np.pad(x, ((0, 0), (top, kernel_h * gap_h), (left, kernel_w * gap_w), (0, 0)), constant_values=padding)
    for row, column in np.ndindex(kernel_h, kernel_w):
        yield (row, column), x[:, row * gap_h :: stride_h, column * gap_w :: stride_w][:, :height, :width]


def products(x, weights):
    """Floats hold these sums exactly, and only they have a fast matrix product."""
    kind = np.float32 if x.shape[-1] <= 1024 else np.float64
    return (x.astype(kind).reshape(-1, x.shape[-1]) @ weights.T.astype(kind)).astype(np.int32).reshape(*x.shape[:3], -1)


def convolve(x, weights, op):
    return sum(products(tap, weights[:, row, column]) for (row, column), tap in taps(x, op, 0))


def convolve_transposed(x, weights, op):
    """The weights are stored as those of the convolution that does the same to an input spread out with zeros."""
    (kernel_w, kernel_h), (stride_w, stride_h) = op.attributes["kernel"], op.attributes["stride"]
    assert (kernel_w, kernel_h, op.attributes["pad"]) == (stride_w, stride_h, [0] * 4)
    sums = np.empty(op.shape, np.int32)
    for row, column in np.ndindex(kernel_h, kernel_w):
        sums[:, row::stride_h, column::stride_w] = products(x, weights[:, -1 - row, -1 - column])
    return sums

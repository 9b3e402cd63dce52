"""The forward computation of one node."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dlakit.base.arrays import Array, FloatArray
from dlakit.base.errors import DataError
from dlakit.executor import windows
from dlakit.executor.functions import apply_pointwise
from dlakit.graph import ops
from dlakit.graph.core import Node
from dlakit.graph.parameters import Store

Values = Mapping[str, Array]

_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
}


def evaluate(node: Node, inputs: Sequence[Array], store: Store) -> FloatArray:
    """The node's output. It may be a view of an input or of a parameter, so do not write to it."""
    return forward(node, inputs, parameter_values(node, store))


def parameter_values(node: Node, store: Store) -> Values:
    return {role: parameter.value(store) for role, parameter in node.parameters.items()}


def forward(node: Node, inputs: Sequence[Array], values: Values) -> FloatArray:
    arrays = [np.asarray(x, np.float32) for x in inputs]
    with np.errstate(all="ignore"):
        result = _of_one(node, arrays[0], values) if len(arrays) == 1 else None
        return np.asarray(_of_several(node.op, arrays, values) if result is None else result, np.float32)


def _of_several(op: ops.Op, inputs: Sequence[Array], values: Values) -> Any:
    match op:
        case ops.Constant():
            return values["value"].reshape(op.shape)
        case ops.Elementwise():
            if op.coefficients:
                inputs = [x if factor == 1 else x * factor for x, factor in zip(inputs, op.coefficients, strict=True)]
            return functools.reduce(_BINARY[op.kind], inputs)
        case ops.Concat():
            return np.concatenate(inputs, op.axis)
        case ops.MatMul():
            return np.matmul(*inputs)
        case ops.Compare():
            return getattr(np, op.kind)(*inputs)
        case ops.Select():
            return np.where(inputs[0] != 0, inputs[1], inputs[2])
    raise NotImplementedError(op)


def _of_one(node: Node, x: Array, values: Values) -> Any:
    """The output of an operator that takes exactly one input, or None for any other."""
    match op := node.op:
        case ops.Pointwise():
            return apply_pointwise(op, x)
        case ops.Conv():
            return _add_bias(windows.convolve(op, x, values["weight"]), values, 1)
        case ops.ConvTranspose():
            return _add_bias(windows.convolve_transposed(op, x, values["weight"]), values, 1)
        case ops.Dense():
            weight = values["weight"]
            matrix = weight.reshape(-1, op.features) if op.transposed else weight.reshape(op.features, -1).T
            product = _add_bias(x.reshape(-1, math.prod(x.shape[op.axis :])) @ matrix, values, 1)
            return product.reshape(*x.shape[: op.axis], op.features)
        case ops.BatchNorm():
            return _batch_norm(op, x, values)
        case ops.Scale():
            scaled = x * _aligned(values["scale"], op.axis, x) if "scale" in values else x.copy()
            return _add_bias(scaled, values, op.axis)
        case ops.PRelu():
            slope = values["slope"].reshape(-1 if values["slope"].size > 1 else ())
            return np.maximum(x, 0) + np.minimum(x, 0) * _aligned(slope, 1, x)
        case ops.Pool():
            return windows.pool(op, x)
        case ops.Lrn():
            return windows.local_response(op, x)
        case ops.Resize():
            return windows.resize(op, x)
        case ops.Reduce():
            return getattr(x, op.kind)(axis=op.axes, keepdims=op.keep_axes)
        case ops.Normalize():
            centred = x - x.mean(op.axes, keepdims=True)
            return centred / np.sqrt(np.square(centred).mean(op.axes, keepdims=True) + op.epsilon)
        case ops.Softmax():
            powers = np.exp(x - x.max(op.axis, keepdims=True))
            return powers / powers.sum(op.axis, keepdims=True)
        case ops.LogSoftmax():
            shifted = x - x.max(op.axis, keepdims=True)
            return shifted - np.log(np.exp(shifted).sum(op.axis, keepdims=True))
        case ops.TopK():
            return _top(op, x)
        case ops.Lookup():
            table = values["table"]
            if (outside := x[~((x >= 0) & (x < len(table)))]).size:
                raise DataError(
                    f"{node.layer} looks up entry {outside[0]:g} of {len(table)}. Check the input's values."
                )
            return table[x.astype(np.intp)]
    return _rearranged(op, x)


def _rearranged(op: ops.Op, x: Array) -> Array | None:
    match op:
        case ops.Slice():
            for axis, taken in op.ranges:
                part = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
                x = x[(slice(None),) * axis + (part,)]
            return x
        case ops.Gather():
            return x.take(op.indices, op.axis)
        case ops.Pad(mode="constant"):
            return np.pad(x, op.amounts, constant_values=op.value)
        case ops.Pad():
            return np.pad(x, op.amounts, op.mode)
        case ops.Upsample():
            return x.repeat(op.factor[1], 3).repeat(op.factor[0], 2)
        case ops.Reshape():
            return x.reshape(op.shape)
        case ops.Transpose():
            return x.transpose(op.axes)
    return None


def _aligned(value: Array, axis: int, x: Array) -> Array:
    return value.reshape(value.shape + (1,) * (x.ndim - axis - value.ndim)) if value.ndim else value


def _add_bias(fresh: Array, values: Values, axis: int) -> Array:
    if "bias" in values:
        fresh += _aligned(values["bias"], axis, fresh)
    return fresh


def _batch_norm(op: ops.BatchNorm, x: Array, values: Values) -> Array:
    count = values["count"].item() if "count" in values else 1.0
    mean, variance = (values[role].astype(np.float64) * (1 / count if count else 0) for role in ("mean", "variance"))
    factor = values.get("scale", 1.0) / np.sqrt(variance + op.epsilon)
    offset = values.get("bias", 0.0) - mean * factor
    return _add_bias(x * _aligned(factor.astype(np.float32), 1, x), {"bias": offset.astype(np.float32)}, 1)


def _top(op: ops.TopK, x: Array) -> Array:
    if op.ties_to_last:
        order = np.flip(np.argsort(x, op.axis, kind="stable"), op.axis)
    else:
        order = np.argsort(-x, op.axis, kind="stable")
    indices = order.take(range(op.count), op.axis)
    return np.take_along_axis(x, indices, op.axis) if op.values else indices

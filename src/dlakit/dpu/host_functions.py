"""The CPU operators of an xmodel, as functions of the operator and its real inputs. Images are NHWC."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dlakit.base.arrays import Array, shape_text
from dlakit.base.limits import DPU_TENSOR, LAYER_PRODUCTS
from dlakit.dpu.fixed_point import HALF_UP, real, rounded
from dlakit.dpu.network import HostOperator
from dlakit.executor.forward import forward
from dlakit.graph import ops
from dlakit.graph.core import Layer, Node

Function = Callable[..., Array]

_SPARE_TAPS = 64
_MOST_BOX_SHAPES = 256


def _expect(operator: HostOperator, *shape: int) -> None:
    """Before the work is done, since damaged attributes could ask for any amount of it."""
    if math.prod(shape) != math.prod(operator.output.shape):
        raise ValueError(f"its result would be {shape_text(shape)}, not {shape_text(operator.output.shape)}")


def _broadcast(operator: HostOperator, *inputs: Array) -> tuple[Array, ...]:
    _expect(operator, *np.broadcast_shapes(*(x.shape for x in inputs)))
    return inputs


def _biased(operator: HostOperator, x: Array, bias: tuple[Array, ...]) -> Array:
    return sum(_broadcast(operator, x, *bias)[1:], x)


def _float(operator: HostOperator, op: ops.Op, *inputs: Array, **parameters: Array) -> Array:
    if isinstance(op, ops.Elementwise | ops.MatMul | ops.Conv | ops.Pool | ops.Resize):
        _expect(operator, *op.output_shape(*(x.shape for x in inputs)))
    return forward(Node(Layer(operator.name, operator.kind), op, (), operator.output.name), inputs, parameters)


def _on_image(operator: HostOperator, op: ops.Op, x: Array, **parameters: Array) -> Array:
    return _float(operator, op, x.transpose(0, 3, 1, 2), **parameters).transpose(0, 2, 3, 1)


def _by_executor(make: Callable[[Any], ops.Op]) -> Function:
    """`make` turns the attributes into the float executor's operator."""
    return lambda operator, *inputs: _float(operator, make(operator.attributes), *inputs)


def _always(op: ops.Op) -> Function:
    return _by_executor(lambda _: op)


def _reduction(kind: Any) -> Function:
    return _by_executor(lambda a: ops.Reduce(kind, tuple(a["axis"])))


def _constant(operator: HostOperator) -> Array:
    return real(np.frombuffer(operator.attributes["data"], operator.output.dtype), operator.output)


def _fix(operator: HostOperator, x: Array) -> Array:
    a = operator.attributes
    if a["bit_width"] not in range(1, 65):
        raise ValueError(f"its bit_width is {a['bit_width']}")
    least = -(1 << a["bit_width"] - 1) if a.get("if_signed", True) else 0
    steps = rounded(x, a["fix_point"], least, least + (1 << a["bit_width"]) - 1, a.get("round_mode", HALF_UP))
    return np.asarray(steps * 2.0 ** -a["fix_point"])


def _fixed_hard_sigmoid(operator: HostOperator, x: Array) -> Array:
    """The ALU's own arithmetic, in which 2731 / 2**14 stands for a sixth."""
    a = operator.attributes
    steps = x.astype(np.float64) / operator.inputs[0].scale + 3 * 2.0 ** a["hsigmoid_in"]
    return np.asarray(np.clip(steps * 2731, 0, 2**32) * 2.0 ** -a["shift_hsigmoid"] * operator.output.scale)


def _softmax(operator: HostOperator, x: Array) -> Array:
    """In steps that C repeats to the bit: NumPy's float32 exponential and pairwise sum vary with the processor."""
    axis = operator.attributes.get("axis", -1)
    powers = np.exp(x - x.max(axis, keepdims=True), dtype=np.float64).astype(np.float32)
    return np.asarray(powers / np.cumsum(powers, axis).take([-1], axis))


def _window(operator: HostOperator, x: Array) -> tuple[ops.Window, ops.Pair]:
    """The window, and how far it passes the padding. The file's pairs are (width, height)."""
    a, sizes = operator.attributes, x.shape[1:3]
    if a.get("global"):
        return ops.Window(sizes), (0, 0)
    kernel, stride, dilation = (tuple(a.get(name, (1, 1))[::-1]) for name in ("kernel", "stride", "dilation"))
    left, right, top, bottom = a.get("pad", (0, 0, 0, 0))
    before, after, beyond = [top, left], [bottom, right], [0, 0]
    for axis in (0, 1):
        covered = (operator.output.shape[1 + axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1
        lacking = max(covered - sizes[axis] - before[axis] - after[axis], 0)
        if a.get("pad_mode") == "SAME":
            before[axis] += lacking // 2
            after[axis] += lacking - lacking // 2
        elif a.get("count_include_invalid"):
            after[axis] += lacking
        else:
            beyond[axis] = lacking
    padded = [size + sum(more) for size, *more in zip(sizes, before, after, beyond, strict=True)]
    DPU_TENSOR.check(len(x) * math.prod(padded) * x.shape[3], "its padded input")
    if any(taps > 2 * size + _SPARE_TAPS for taps, size in zip(kernel, sizes, strict=True)):
        raise ValueError(f"its window of {shape_text(kernel)} is far larger than its input")
    LAYER_PRODUCTS.check(math.prod((*kernel, *operator.output.shape)), "it")
    return ops.Window(kernel, stride, dilation, tuple(before), tuple(after)), (beyond[0], beyond[1])


def _pool(operator: HostOperator, x: Array) -> Array:
    window, beyond = _window(operator, x)
    counted = operator.attributes.get("count_include_pad", True)
    return _on_image(operator, ops.Pool("max" if "max" in operator.kind else "average", window, beyond, counted), x)


def _convolution(operator: HostOperator, x: Array, weights: Array, *bias: Array) -> Array:
    channels = operator.output.shape[3]
    if operator.kind.startswith("depthwise"):
        weights = weights.transpose(3, 0, 1, 2).reshape(channels, *weights.shape[1:3], 1)
    op = ops.Conv(channels, _window(operator, x)[0], x.shape[3] // weights.shape[3])
    LAYER_PRODUCTS.check(math.prod(operator.output.shape) * weights[0].size, "it")
    return _biased(operator, _on_image(operator, op, x, weight=weights.transpose(0, 3, 1, 2)), bias)


def _matmul(operator: HostOperator, left: Array, right: Array, *bias: Array) -> Array:
    a = operator.attributes
    left, right = (x.swapaxes(-1, -2) if a.get(f"transpose_{side}") else x for side, x in (("a", left), ("b", right)))
    LAYER_PRODUCTS.check(math.prod(operator.output.shape) * left.shape[-1], "it")
    return _biased(operator, _float(operator, ops.MatMul(), left, right), bias)


def _inner_product(operator: HostOperator, x: Array, weights: Array, *bias: Array) -> Array:
    axis = operator.attributes["axis"]
    _expect(operator, *x.shape[:axis], len(weights))
    LAYER_PRODUCTS.check(x.size * len(weights), "it")
    return _biased(operator, _float(operator, ops.Dense(len(weights), axis), x, weight=weights), bias)


def _resize(operator: HostOperator, x: Array, *_size: Array) -> Array:
    a, size = operator.attributes, operator.output.shape[1:3]
    corners, centres, nearest = a.get("align_corners"), a.get("half_pixel_centers"), a["mode"] == "NEAREST"
    rows, columns = (
        (old - 1) / (new - 1) if corners and new > 1 else old / new for old, new in zip(x.shape[1:3], size, strict=True)
    )
    top, left = (
        step / 2 - (0 if nearest else 0.5) if centres else 0.5 if nearest and corners else 0 for step in (rows, columns)
    )
    op = ops.Resize((size[0], size[1]), "nearest" if nearest else "linear", (rows, columns), (top, left))
    return _on_image(operator, op, x)


def _slice(operator: HostOperator, x: Array) -> Array:
    a = operator.attributes
    return x[tuple(map(slice, a["begin"], a["end"], a["strides"]))]


def _pad(operator: HostOperator, x: Array) -> Array:
    a = operator.attributes
    amounts, mode = np.reshape(a["paddings"], (-1, 2)), a.get("mode", "CONSTANT").lower()
    _expect(operator, *(size + sum(pair) for size, pair in zip(x.shape, amounts.tolist(), strict=True)))
    if mode not in ("constant", "edge", "reflect", "symmetric"):
        raise ValueError(f"its mode is {mode}")
    if mode != "constant":
        return np.asarray(np.pad(x, amounts, mode))
    return np.pad(x, amounts, constant_values=np.resize(a.get("constant_values") or 0, amounts.shape))


def _l2_normalize(operator: HostOperator, x: Array) -> Array:
    squares = np.square(x).sum(tuple(operator.attributes["axis"]), keepdims=True)
    return np.asarray(x / np.sqrt(np.maximum(squares, operator.attributes.get("epsilon", 1e-12))))


def _prior_boxes(operator: HostOperator, features: Array, image: Array) -> Array:
    """SSD's default boxes as (left, top, right, bottom) in fractions of the image, and then their variances."""
    a = operator.attributes
    if max(len(a.get("aspect_ratio", ())), len(a["min_sizes"])) > _MOST_BOX_SHAPES:
        raise ValueError(f"it has over {_MOST_BOX_SHAPES} sizes or aspect ratios")
    ratios: list[float] = []
    for given in a.get("aspect_ratio", ()):
        if not any(math.isclose(given, ratio, abs_tol=1e-6) for ratio in (1, *ratios)):
            ratios += (given, 1 / given) if a.get("flip", True) else (given,)
    sizes = []
    for index, least in enumerate(a["min_sizes"]):
        sizes += [(side, side) for side in (least, *(math.sqrt(least * m) for m in a.get("max_sizes", ())[index:][:1]))]
        sizes += [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
    _expect(operator, 2, *features.shape[1:3], len(sizes), 4)
    cells, extent = np.array(features.shape[2:0:-1]), np.array(image.shape[2:0:-1])
    step = np.array(a["step"][::-1]) if any(a.get("step", ())) else extent / cells
    centres = (np.stack(np.meshgrid(*map(np.arange, cells)), axis=-1)[:, :, None] + a.get("offset", 0.5)) * step
    boxes = np.concatenate([(centres + sign * np.array(sizes) / 2) / extent for sign in (-1, 1)], axis=-1)
    return np.stack([boxes.clip(0, 1) if a.get("clip") else boxes, np.broadcast_to(a["variance"], boxes.shape)])


_REARRANGING: dict[str, Function] = {
    # Every result is given the shape and the type of the operator's tensor afterwards, which is all that these do.
    **dict.fromkeys(("identity", "reshape", "flatten", "squeeze"), lambda _, x, *shape: x),
    "const": _constant,
    "concat": _by_executor(lambda a: ops.Concat(a["axis"])),
    "transpose": _by_executor(lambda a: ops.Transpose(tuple(a["order"]))),
    "strided_slice": _slice,
}
_FUNCTION_NAMES = ("exp", "gelu", "hard-swish", "mish", "neg", "selu", "sigmoid", "tanh")
_BINARY_KINDS: tuple[Any, ...] = ("add", "sub", "mul", "div", "min", "max")

FUNCTIONS: dict[str, Function] = {
    **_REARRANGING,
    **{f"{kind}-fix": _REARRANGING[kind] for kind in ("const", "reshape", "concat", "strided_slice")},
    **dict.fromkeys(("fix2float", "float2fix"), _REARRANGING["identity"]),
    **{kind: _always(ops.Function(kind.replace("-", "_"))) for kind in _FUNCTION_NAMES},
    **{kind: _always(ops.Elementwise(kind)) for kind in _BINARY_KINDS},
    **{f"reduction_{kind}": _reduction(kind) for kind in ("mean", "sum", "max")},
    **dict.fromkeys(("maxpool2d", "avgpool2d"), _pool),
    **dict.fromkeys(("conv2d", "depthwise-conv2d"), _convolution),
    "argmax": _by_executor(lambda a: ops.TopK(a["axis"])),
    "elu": _by_executor(lambda a: ops.Function("elu", (a.get("alpha", 1.0),))),
    "fix": _fix,
    "hard-sigmoid": _always(ops.Function("hard_sigmoid", (1 / 6, 0.5))),
    "hard-sigmoid-fix": _fixed_hard_sigmoid,
    "inner-product": _inner_product,
    "l2_normalize": _l2_normalize,
    "leaky-relu": _by_executor(lambda a: ops.Relu(a["alpha"])),
    "matmul": _matmul,
    "pad": _pad,
    "prelu": lambda operator, x, slopes: np.where(x < 0, np.multiply(*_broadcast(operator, x, slopes)), x),
    "priorbox": _prior_boxes,
    "relu": _always(ops.Relu()),
    "relu6": _always(ops.Clip(0, 6)),
    "resize": _resize,
    "softmax": _softmax,
    "stack": lambda operator, *inputs: np.stack(inputs, operator.attributes["axis"]),
    "swish": _always(ops.Function("silu")),
}

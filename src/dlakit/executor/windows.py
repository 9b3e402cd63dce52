"""The operators that slide a window over an image: convolution, pooling, LRN and resizing."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dlakit.base.arrays import Array, ceil_div
from dlakit.graph import ops
from dlakit.graph.interpolation import average_divisors, interpolation_taps

# How many elements of patches are copied at a time. Depthwise convolution does so little with each that they must
# stay in the cache; a full convolution gains more from wide matrix products.
_MATRIX_ELEMENTS = 1 << 21
_CACHED_ELEMENTS = 1 << 17


def patches(x: Array, window: ops.Window, fill: float = 0.0) -> Array:
    """A read-only view [N, C, kernel height, kernel width, output height, output width] of what each window sees."""
    (top, left), (bottom, right) = window.pad_before, window.pad_after
    if top or left or bottom or right:
        rows, channels, height, width = x.shape
        padded = np.full((rows, channels, top + height + bottom, left + width + right), fill, x.dtype)
        padded[:, :, top : top + height, left : left + width] = x
        x = padded
    view = sliding_window_view(x, (window.extent(0), window.extent(1)), axis=(2, 3))
    stride, dilation = window.stride, window.dilation
    taken: Array = view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    return taken.transpose(0, 1, 4, 5, 2, 3)


def convolve(op: ops.Conv, x: Array, weight: Array) -> Array:
    view = patches(x, op.window)
    rows, (height, width) = len(x), view.shape[4:]
    kernels = weight.reshape(op.groups, op.channels // op.groups, -1)
    depth = kernels.shape[2]
    view = view.reshape(rows, op.groups, -1, *view.shape[2:])
    result = np.empty((rows, *kernels.shape[:2], height, width), np.float32)
    budget = _CACHED_ELEMENTS if op.groups > 1 and weight.shape[1] == 1 else _MATRIX_ELEMENTS
    for taken, groups, lines in _blocks((rows, op.groups, height), budget // (depth * width)):
        block, target = view[taken, groups, :, :, :, lines], result[taken, groups, :, lines]
        if len(block) > 1 and height * width < min(256, kernels.shape[1]):
            # Small images share one product, so that the weights are read once.
            columns = np.moveaxis(block, 0, 4).reshape(block.shape[1], depth, -1)
            product = (kernels[groups] @ columns).reshape(*target.shape[1:3], len(block), height, width)
            target[...] = np.moveaxis(product, 2, 0)
        else:
            columns = np.ascontiguousarray(block).reshape(*block.shape[:2], depth, -1)
            np.matmul(kernels[groups], columns, out=target.reshape(*target.shape[:3], -1))
    return result.reshape(rows, op.channels, height, width)


def _blocks(sizes: tuple[int, ...], budget: int) -> Iterator[tuple[slice, ...]]:
    """Cover an array of these sizes with blocks of about `budget` cells, keeping the last axes whole longest."""
    steps = [max(1, budget // math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
    cuts = [
        [slice(start, start + step) for start in range(0, size, step)] for size, step in zip(sizes, steps, strict=True)
    ]
    return itertools.product(*cuts)


def convolve_transposed(op: ops.ConvTranspose, x: Array, weight: Array) -> Array:
    """Each input pixel adds a copy of the kernel to the output, one line of the kernel at a time."""
    rows, _, height, width = x.shape
    window = op.window
    (stride_y, stride_x), (top, left) = window.stride, window.pad_before
    sizes = op.output_shape(x.shape)[2:]
    spans = ((height - 1) * stride_y + 1, (width - 1) * stride_x + 1)
    whole = [spans[axis] + window.extent(axis) - 1 + op.output_padding[axis] for axis in (0, 1)]
    result = np.zeros((rows, op.channels, *whole), np.float32)
    pixels = x.reshape(rows, op.groups, -1, height * width)
    for line in range(window.kernel[0]):
        kernels = weight[:, :, line].reshape(op.groups, pixels.shape[2], -1).transpose(0, 2, 1)
        terms = (kernels @ pixels).reshape(rows, op.channels, window.kernel[1], height, width)
        y = line * window.dilation[0]
        for tap in range(window.kernel[1]):
            start = tap * window.dilation[1]
            result[:, :, y : y + spans[0] : stride_y, start : start + spans[1] : stride_x] += terms[:, :, tap]
    return result[:, :, top : top + sizes[0], left : left + sizes[1]]


def pool(op: ops.Pool, x: Array) -> Array:
    after = op.window.pad_after
    window = replace(op.window, pad_after=(after[0] + op.overhang[0], after[1] + op.overhang[1]))
    if op.kind == "max":
        return _fold_windows(np.maximum, x, window, float(np.finfo(np.float32).min))
    return _fold_windows(np.add, x, window, 0.0) / average_divisors(op, x.shape[2:])


def _fold_windows(combine: np.ufunc, x: Array, window: ops.Window, fill: float) -> Array:
    """Sums and maxima are separable: down the columns first, then along the lines."""
    kernel, stride, dilation = window.kernel, window.stride, window.dilation
    down = replace(window, kernel=(kernel[0], 1), stride=(stride[0], 1))
    along = ops.Window((1, kernel[1]), (1, stride[1]), dilation)
    x = functools.reduce(combine, np.moveaxis(patches(x, down, fill)[:, :, :, 0], 2, 0))
    result: Array = functools.reduce(combine, np.moveaxis(patches(x, along)[:, :, 0], 2, 0))
    return result


def local_response(op: ops.Lrn, x: Array) -> Array:
    before, after = (op.size - 1) // 2, ceil_div(op.size - 1, 2)
    if op.across_channels:
        window = ops.Window((op.size, 1), pad_before=(before, 0), pad_after=(after, 0))
        squares = np.square(x).reshape(len(x), 1, x.shape[1], -1)
    else:
        window = ops.Window((op.size, op.size), pad_before=(before, before), pad_after=(after, after))
        squares = np.square(x)
    sums = _fold_windows(np.add, squares, window, 0.0).reshape(x.shape)
    result: Array = x * (op.bias + op.alpha / math.prod(window.kernel) * sums) ** -op.beta
    return result


def resize(op: ops.Resize, x: Array) -> Array:
    for axis in (2, 3):
        terms = (
            x.take(indices, axis) * (weights[:, None] if axis == 2 else weights)
            for indices, weights in interpolation_taps(op, axis - 2, x.shape[axis])
        )
        x = functools.reduce(np.add, terms)
    return x

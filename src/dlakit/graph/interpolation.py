"""The weights with which resizing and average pooling sum their pixels."""

from typing import Any

import numpy as np

from dlakit.base.arrays import Array, Shape
from dlakit.graph import ops


def interpolation_taps(op: ops.Resize, axis: int, size: int) -> list[tuple[Array, Array]]:
    """For each term of the sum, the input index and the weight of every output. Axis 0 is the height."""
    positions = np.arange(op.size[axis]) * op.steps[axis] + op.starts[axis]
    # Steps such as 1/3 are not exact, and a whole position must not fall to the pixel before it.
    below = np.floor(positions + 1e-9)
    offsets = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[op.mode]
    return [
        (
            np.clip(below + offset, 0, size - 1).astype(np.int64),
            _weight(op, np.abs(positions - below - offset)).astype(np.float32),
        )
        for offset in offsets
    ]


def _weight(op: ops.Resize, distance: Array) -> Any:
    if op.mode == "nearest":
        return np.ones_like(distance)
    if op.mode == "linear":
        return 1 - distance
    a = op.cubic_coefficient
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)


def average_divisors(op: ops.Pool, sizes: Shape) -> Array:
    """For each output pixel, how many elements its window counts (at least 1), given the input's height and width."""
    window, counts = op.window, []
    for axis, size in enumerate(sizes):
        starts = np.arange(window.positions(axis, size + op.overhang[axis])) * window.stride[axis]
        taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis] - window.pad_before[axis]
        counted = taps < size + window.pad_after[axis] if op.count_padding else (taps >= 0) & (taps < size)
        counts.append(counted.sum(axis=1))
    divisors: Array = np.maximum(np.outer(*counts), 1).astype(np.float32)
    return divisors

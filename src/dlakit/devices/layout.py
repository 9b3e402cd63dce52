"""The arithmetic of strided views. Strides and offsets count elements."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlakit.base.arrays import Shape, shape_text
from dlakit.base.errors import UnsupportedError

AXES = 8
_RECORD = np.dtype([("rank", "i4"), ("size", "i4", AXES), ("start", "i4", 4), ("stride", "i4", (AXES, 4))])


@dataclass(frozen=True, slots=True)
class View:
    shape: Shape
    strides: Shape
    offset: int = 0

    def order(self) -> Shape:
        """The axes as they lie in memory, outermost first."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self) -> bool:
        """Whether it lies in C order, with no gaps."""
        steps = zip(self.shape, self.strides, dense(self.shape).strides, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in steps)

    def picked(self, axes: Sequence[int]) -> "View":
        return View(tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes), self.offset)

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(shape, (*[0] * (len(shape) - len(strides)), *strides), self.offset)

    def indexed(self, key: Any) -> "View":
        """By NumPy's basic indexing."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if Ellipsis not in keys:
            keys.append(Ellipsis)
        gap = keys.index(Ellipsis)
        keys[gap : gap + 1] = [slice(None)] * (len(self.shape) - len(keys) + 1 + keys.count(None))
        axes, offset, result = zip(self.shape, self.strides, strict=True), self.offset, []
        for part in keys:
            size, stride = (1, 0) if part is None else next(axes)
            taken: Any = range(size)[slice(None) if part is None else part]
            if isinstance(taken, range):
                result.append((len(taken), stride * taken.step))
                taken = taken.start if taken else 0
            offset += taken * stride
        return View(tuple(size for size, _ in result), tuple(stride for _, stride in result), offset)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if that takes a copy."""
        if 0 in shape:
            return dense(shape)
        runs, strides = [(size, steps[0]) for size, steps in reversed(_merged(self.shape, [self.strides]))], []
        left, stride = 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(shape, tuple(reversed(strides)), self.offset)


@functools.lru_cache(4096)
def dense(shape: Shape, order: Shape | None = None) -> View:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return View(shape, tuple(strides))


@functools.lru_cache(16384)
def layout_record(first: View, *others: View | None) -> Any:
    """The kernels' Layout, for views that broadcast to the first. It goes through them in the first's own order."""
    order = first.order()
    absent = View(first.shape, (0,) * len(order), -1)
    views = [(view or absent).broadcast(first.shape).picked(order) for view in (first, *others, None, None, None)[:4]]
    axes = _merged(views[0].shape, [view.strides for view in views])
    if len(axes) > AXES:
        raise UnsupportedError(f"a device takes up to {AXES} axes, and not {shape_text(first.shape)}. Use the CPU.")
    record = np.zeros((), _RECORD)
    record["rank"], record["start"] = len(axes), [view.offset for view in views]
    for axis, (size, strides) in enumerate(axes):
        record["size"][axis], record["stride"][axis] = size, strides
    return record[()]


def resolved_shape(shape: Sequence[int], count: int) -> Shape:
    """With any -1 worked out."""
    known = math.prod(size for size in shape if size != -1)
    result = tuple(count // max(known, 1) if size == -1 else int(size) for size in shape)
    if math.prod(result) != count:
        raise ValueError(f"cannot reshape {count} elements to {tuple(shape)}")
    return result


def _merged(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, list[int]]]:
    """The fewest axes that walk the same way through every array, innermost first: each a size and the strides."""
    axes: list[tuple[int, list[int]]] = []
    for axis in reversed(range(len(shape))):
        steps = [own[axis] for own in strides]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = axes[-1][0] * shape[axis], axes[-1][1]
        elif shape[axis] != 1:
            axes.append((shape[axis], steps))
    return axes

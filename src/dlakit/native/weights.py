"""Convolution weights, and the forms in which the kernels want them."""

import threading
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import DTypeLike

from dlakit.base.arrays import Array, Shape, ceil_div, round_up

PRODUCTS_PER_PASS = 64


class Weights:
    """Weights of shape (kernels, rows, columns, channels). Layers that share them share their packed forms."""

    def __init__(self, shape: Shape, dtype: DTypeLike, read: Callable[[], Array]) -> None:
        """`read` gives the values. It is called whenever a form is made, so that nothing but the forms is kept."""
        if len(shape) != 4 or not all(shape):
            raise ValueError("weights have four axes, none of them empty")
        self.shape, self.dtype, self._read = shape, np.dtype(dtype), read
        self._forms: dict[Hashable, tuple[Array, ...]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, values: Array) -> "Weights":
        """A copy of an array."""
        return cls(values.shape, values.dtype, values.copy().view)

    @property
    def values(self) -> Array:
        values = np.ascontiguousarray(self._read())
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ValueError("the weights are not of the shape and type that were promised")
        return values

    def form(self, pack: Callable[..., tuple[Array, ...]], *arguments: Hashable) -> tuple[Array, ...]:
        """`pack(values, *arguments)`, worked out once."""
        with self._lock:
            if (pack, arguments) not in self._forms:
                self._forms[pack, arguments] = pack(self.values, *arguments)
            return self._forms[pack, arguments]


def pass_order(shape: tuple[int, ...], image_rows: int) -> Array:
    """Which of a kernel's flattened weights meet in each pass of the fp16 multipliers; -1 is an idle multiplier.

    Rounding happens after each pass, so this order is part of the result.
    """
    _, rows, columns, channels = shape
    index = np.arange(rows * columns * channels).reshape(rows if image_rows else rows * columns, -1)
    merged = max(image_rows, 1)
    share = PRODUCTS_PER_PASS // merged
    taps, depth = index.shape
    index = np.pad(index, ((0, round_up(taps, merged) - taps), (0, round_up(depth, share) - depth)), constant_values=-1)
    return index.reshape(-1, ceil_div(depth, share), share).swapaxes(0, 1).reshape(-1, PRODUCTS_PER_PASS)

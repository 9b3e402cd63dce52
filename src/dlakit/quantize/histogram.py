"""The values that a tensor took, in constant memory, and the range that represents them best."""

import math

import numpy as np

from dlakit.base.arrays import Array, FloatArray
from dlakit.quantize.tables import Range

_STEPS = 255
_CANDIDATES = np.geomspace(1, 1 / 8, 48)
# The top half of a float32 is a bin: 128 to the octave, whatever the tensor's magnitude turns out to be.
_CENTRES = ((np.arange(1 << 16, dtype=np.uint32) << 16) | 0x8000).view(np.float32)


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(len(_CENTRES), np.int64)
        self._low = self._high = 0.0

    @property
    def extremes(self) -> Range:
        """Infinite or NaN if a value was."""
        return Range(self._low, self._high)

    def add(self, values: FloatArray) -> None:
        flat = np.ravel(values, "K")
        self._low, self._high = float(flat.min(initial=self._low)), float(flat.max(initial=self._high))
        self._counts += np.bincount(flat.view(np.uint32) >> 16, minlength=len(_CENTRES))

    def best_range(self) -> Range:
        """The range with the least squared error: a narrower one rounds more finely, and clips more."""
        used = np.flatnonzero(self._counts)
        values, counts = np.clip(_CENTRES[used].astype(np.float64), self._low, self._high), self._counts[used]
        # Zero is always on the grid, so it suffers no rounding.
        rounded = counts[np.abs(values) > math.ldexp(1, -100)].sum()

        def clipping(side: Array, bounds: Array) -> Array:
            return np.asarray(np.square(np.maximum(side - bounds[:, None], 0)) @ counts)

        lows, highs = self._low * _CANDIDATES, self._high * _CANDIDATES
        rounding = rounded * np.square((highs - lows[:, None]) / _STEPS) / 12
        errors = rounding + clipping(-values, -lows)[:, None] + clipping(values, highs)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Range(float(lows[low]), float(highs[high]))

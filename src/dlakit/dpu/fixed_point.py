"""Between real values and those that are stored."""

import numpy as np

from dlakit.base.arrays import Array, FloatArray
from dlakit.dpu.network import Value

HALF_UP = "DPU_ROUND"
ROUNDINGS = (HALF_UP, "STD_ROUND", "PY3_ROUND")


def rounded(values: Array, fix_point: int, least: int, most: int, rounding: str = HALF_UP) -> Array:
    """The nearest whole numbers of steps, still as floats. The other two roundings are half away and half even."""
    with np.errstate(over="ignore"):
        steps = np.clip(values * 2.0**fix_point, least, most)
    if rounding == "PY3_ROUND":
        return np.asarray(np.rint(steps))
    # Adding a half first would round the float just below a half upwards.
    whole = np.floor(steps)
    rest = steps - whole
    whole += rest >= 0.5 if rounding == HALF_UP else (rest > 0.5) | ((rest == 0.5) & (steps > 0))
    return np.asarray(whole)


def store(values: Array, value: Value, rounding: str = HALF_UP) -> Array:
    if value.dtype.kind != "f":
        limits = np.iinfo(value.dtype)
        exact = values if value.dtype.itemsize <= 2 else values.astype(np.float64)
        values = rounded(exact, value.fix_point, limits.min, min(limits.max, 1 << 53), rounding)
    return values.astype(value.dtype, copy=False)


def real(stored: Array, value: Value) -> FloatArray:
    values = stored.astype(np.float32, copy=False)
    return values * np.float32(value.scale) if value.fix_point else values

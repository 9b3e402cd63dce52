"""Names for the array types, and the integer arithmetic of sizes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FloatArray = NDArray[np.float32]
Shape = tuple[int, ...]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def shape_text(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "a scalar"

"""NVIDIA's two CPU operations, with its runtime's own rounding at every step."""

import numpy as np

from dlakit.base.arrays import Array, FloatArray, ceil_div
from dlakit.nvdla.loadable.cpu import CpuBuffer, CpuOperation


def to_half(values: Array) -> Array:
    """Round float32 to fp16 with ties away from zero, as NVIDIA's software does. NumPy's go to even."""
    with np.errstate(over="ignore"):
        return np.asarray(values.astype(np.float64) * (1 + 2.0**-40), np.float16)


def extent(operation: CpuOperation, buffer: CpuBuffer) -> int:
    """The number of bytes of `buffer` that the operation touches."""
    itemsize, src = np.dtype(buffer.dtype).itemsize, operation.src
    if operation.kind == "softmax":
        return src.channels * itemsize
    before_last_surface = (ceil_div(src.channels * itemsize, buffer.atom_bytes) - 1) * buffer.surface_stride
    return before_last_surface + (src.height - 1) * buffer.line_stride + src.width * buffer.atom_bytes


def softmax(operation: CpuOperation, src: Array, dst: Array) -> FloatArray:
    """From the bytes `src` to the bytes `dst`. Returns the real values that went in."""
    stored = src.view(operation.src.dtype)
    integers = stored.dtype == np.int8
    with np.errstate(all="ignore"):
        logits = stored.astype(np.float32) * np.float32(operation.in_scale if integers else 1)
        values = to_half(logits).astype(np.float32)
        # Computed in double and rounded, the exponential is the same on every machine.
        weights = np.exp(values - np.fmax.reduce(values), dtype=np.float64).astype(np.float32)
        # A running sum adds in NVIDIA's order; `sum` does not.
        shares = to_half(weights / np.cumsum(weights)[-1])
        dst.view(stored.dtype)[:] = _to_int8(shares, operation.out_scale) if integers else shares
    return logits


def power(operation: CpuOperation, src: Array, dst: Array) -> None:
    source, result = _atoms(operation, operation.src, src), _atoms(operation, operation.dst, dst)
    integers = source.dtype == np.int8
    with np.errstate(all="ignore"):
        values = source.astype(np.float32) * np.float32(operation.in_scale if integers else 1)
        bases = np.float32(operation.shift) + np.float32(operation.scale) * values
        powers = np.power(bases, operation.power, dtype=np.float64).astype(np.float32)
        stored = _to_int8(powers, operation.out_scale) if integers else to_half(powers)
    surfaces, _, _, lanes = source.shape
    in_use = np.arange(surfaces * lanes).reshape(surfaces, 1, 1, lanes) < operation.src.channels
    np.copyto(result, stored, where=in_use)


def _atoms(operation: CpuOperation, buffer: CpuBuffer, data: Array) -> Array:
    itemsize, src = np.dtype(buffer.dtype).itemsize, operation.src
    lanes = buffer.atom_bytes // itemsize
    strides = (buffer.surface_stride, buffer.line_stride, buffer.atom_bytes, itemsize)
    return np.ndarray((ceil_div(src.channels, lanes), src.height, src.width, lanes), buffer.dtype, data, 0, strides)


def _to_int8(values: Array, scale: float) -> Array:
    """Truncated, not rounded."""
    steps = values.astype(np.float32) / np.float32(scale)
    return np.asarray(np.where(np.isnan(steps), 0, np.clip(steps, -128, 127)), np.int8)

"""Weights in the orders that the C kernels read."""

from typing import NamedTuple

import numpy as np

from dlakit.base.arrays import Array, round_up
from dlakit.native.weights import pass_order

_CACHE_LINE = 64
_KERNEL_MULTIPLE = 16


class Packing(NamedTuple):
    """Weights lie as [up to `kernels` kernels at a time][`depth` channels at a time][kernel][channel]."""

    kernels: int
    depth: int
    element_size: int


PLAIN = Packing(kernels=1, depth=8, element_size=2)
PACKINGS = {"portable": PLAIN, "avx2": Packing(16, 2, 2), "avx512-vnni": Packing(64, 4, 1)}


def aligned_bytes(size: int) -> Array:
    """Uninitialised memory that starts a cache line."""
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size]


def pack_integers(values: Array, runs: int, packing: Packing) -> tuple[Array, Array]:
    """Each kernel is cut into `runs`, each filled up with zeros. Also gives what undoes an input offset of 128."""
    kernels, depth = len(values), values[0].size // runs
    shape = round_up(kernels, _KERNEL_MULTIPLE), runs, round_up(depth, packing.depth)
    padded = np.zeros(shape, f"i{packing.element_size}")
    padded[:kernels, :, :depth] = values.reshape(kernels, runs, depth)
    packed = aligned_bytes(padded.nbytes).reshape(len(padded), -1)
    if packing is PLAIN:
        packed[...] = padded.reshape(len(padded), -1).view(np.uint8)
    else:
        words = padded.reshape(len(padded), -1).view(np.int32)
        for first in range(0, len(words), packing.kernels):
            group = words[first : first + packing.kernels].T
            packed[first : first + packing.kernels].view(np.int32).reshape(group.shape)[...] = group
    return packed, -128 * padded.sum(axis=(1, 2), dtype=np.int32)


def pack_halves(values: Array, image_rows: int) -> tuple[Array, Array]:
    """Each kernel's weights in the order of the multipliers' passes, and that order."""
    order = pass_order(values.shape, image_rows).ravel()
    flat = np.pad(values.view(np.uint16).reshape(len(values), -1), ((0, 0), (0, 1)))
    return np.ascontiguousarray(flat[:, order]), order

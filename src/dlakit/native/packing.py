"""Weights in the orders that the C kernels read."""

from typing import NamedTuple

import numpy as np

from dlakit.base.arrays import Array, round_up
from dlakit.native.weights import pass_order

_CACHE_LINE = 64
_KERNEL_MULTIPLE = 16
_BLOCK_KERNELS = 64


class Packing(NamedTuple):
    """Weights lie as [up to `kernels` kernels at a time][`depth` channels at a time][kernel][channel]."""

    kernels: int
    depth: int
    element_size: int


PLAIN = Packing(kernels=1, depth=8, element_size=2)
PACKINGS = {"portable": PLAIN, "avx2": Packing(16, 2, 2), "avx512-vnni": Packing(_BLOCK_KERNELS, 4, 1)}


def aligned_bytes(size: int) -> Array:
    """Uninitialised memory that starts a cache line."""
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size]


def _interleaved(words: Array, group_kernels: int) -> Array:
    """(kernels, words) as [group][word][kernel], in bytes, with as many rows as there are kernels."""
    packed = aligned_bytes(words.nbytes).reshape(len(words), -1)
    for first in range(0, len(words), group_kernels):
        group = words[first : first + group_kernels].T
        packed[first : first + group_kernels].view(words.dtype).reshape(group.shape)[...] = group
    return packed


def pack_integers(values: Array, runs: int, packing: Packing) -> tuple[Array, Array]:
    """Each kernel is cut into `runs`, each filled up with zeros. Also gives what undoes an input offset of 128."""
    kernels, depth = len(values), values[0].size // runs
    shape = round_up(kernels, _KERNEL_MULTIPLE), runs, round_up(depth, packing.depth)
    padded = np.zeros(shape, f"i{packing.element_size}")
    padded[:kernels, :, :depth] = values.reshape(kernels, runs, depth)
    flat = padded.reshape(len(padded), -1)
    packed = flat if packing is PLAIN else _interleaved(flat.view(np.int32), packing.kernels)
    return packed, -128 * flat.sum(axis=1, dtype=np.int32)


def pack_halves(values: Array, image_rows: int) -> tuple[Array, Array, Array]:
    """The weights in the order of the multipliers' passes, that order, and whether any weight is a NaN."""
    order = pass_order(values.shape, image_rows).ravel()
    flat = np.pad(values.view(np.uint16).reshape(len(values), -1), ((0, -len(values) % _KERNEL_MULTIPLE), (0, 1)))
    return _interleaved(flat[:, order], _BLOCK_KERNELS), order, np.asarray(np.isnan(values).any())

"""Which element of its window each output of a pooling took, and the gradients that follow from that."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dlakit.base.arrays import Array
from dlakit.executor import batch_last
from dlakit.executor.sliding import padded, pooling_window, taps
from dlakit.executor.windows import LOWEST, pool
from dlakit.graph import ops
from dlakit.graph.interpolation import average_divisors


def pool_gradient(op: ops.Pool, x: Array, y: Array, gradient: Array) -> Any:
    if op.kind == "average":
        return _gathered(op, x, itertools.repeat(gradient / average_divisors(op, x.shape[2:])))
    if batch_last.has_c_loops(x):
        return batch_last.max_pool_gradient(x, y, gradient, op.window)
    return _gathered(op, x, _to_first(gradient, _maxima(op, x, y)))


def pool_positions(op: ops.Pool, x: Array) -> Any:
    y = pool(op, x)
    numbers = np.arange(x.shape[2] * x.shape[3], dtype=np.float32).reshape(1, 1, *x.shape[2:])
    return _picked(op, numbers, y, _maxima(op, x, y))


def stochastic_pool(op: ops.Pool, x: Array, noise: Array) -> Any:
    return _picked(op, x, noise, _draws(op, x, noise))


def stochastic_pool_gradient(op: ops.Pool, x: Array, noise: Array, gradient: Array) -> Array:
    return _gathered(op, x, _to_first(gradient, _draws(op, x, noise)))


def _window_taps(op: ops.Pool, x: Array, fill: float) -> Iterator[Array]:
    window = pooling_window(op)
    return taps(padded(x, window, fill), window, op.output_shape(x.shape)[2:])


def _maxima(op: ops.Pool, x: Array, y: Array) -> Iterator[Array]:
    return (tap == y for tap in _window_taps(op, x, LOWEST))


def _draws(op: ops.Pool, x: Array, noise: Array) -> Iterator[Array]:
    values = list(_window_taps(op, x, 0.0))
    drawn = noise * functools.reduce(np.add, values)
    return (total >= drawn for total in itertools.accumulate(values))


def _to_first(amount: Array, candidates: Iterable[Array]) -> Iterator[Array]:
    """Each tap's share, where the whole amount goes to the first that is a candidate."""
    taken = None
    for candidate in candidates:
        yield amount * (candidate if taken is None else candidate > taken)
        taken = candidate if taken is None else taken | candidate


def _picked(op: ops.Pool, values: Array, output: Array, candidates: Iterable[Array]) -> Any:
    shares = _to_first(np.full_like(output, 1.0), candidates)
    return sum(share * tap for share, tap in zip(shares, _window_taps(op, values, 0.0), strict=True))


def _gathered(op: ops.Pool, x: Array, shares: Iterable[Array]) -> Array:
    window = pooling_window(op)
    image = padded(np.zeros_like(x), window, 0.0)
    for target, share in zip(taps(image, window, op.output_shape(x.shape)[2:]), shares, strict=False):
        target += share
    top, left = window.pad_before
    return image[:, :, top : top + x.shape[2], left : left + x.shape[3]]

"""Fills the look-up tables of the SDP and the CDP.

LO spans the whole range with 257 entries. LE, with 65, magnifies the stretch where LO is furthest off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dlakit.base.arrays import Array
from dlakit.nvdla.loadable.descriptors import Lut, Slope, Table
from dlakit.quantize.tables import Range

Function = Callable[[Array], Array]

_LO_CELLS, _LE_CELLS = 256, 64
_ZOOMS = range(7)
_SAMPLES_PER_CELL = 256
_STRAIGHT_FROM = (8.0, 16.0, 32.0, 64.0, 128.0)
_FAR = 2048.0
_LEVEL = Slope()


@dataclass(frozen=True)
class _Grid:
    start: float
    shift: int
    cells: int

    @property
    def knots(self) -> Array:
        return np.asarray(self.start + np.ldexp(np.arange(self.cells + 1.0), self.shift))

    @property
    def end(self) -> float:
        return float(self.knots[-1])


def exact_lut(results: Array) -> Lut:
    """The table that gives `results[q + 128]` for each int8 q."""
    entries = tuple(int(value) for value in (*results, results[-1]))
    return Lut(lo=entries, lo_start=-128, lo_end=128, le=entries[::4], le_index=2, le_start=-128, le_end=128)


def integer_lut(function: Function, domain: Range) -> Lut:
    """Both the domain and the results are in the hardware's own counts. Outside the table, its ends hold."""

    def entries(x: Array) -> Array:
        return np.clip(_defined(function, x, domain), -(2**15), 2**15 - 1)

    lo, le = _grids(entries, domain, finest=0)
    return _lut(lo, le, lambda knots: np.rint(entries(knots)), int)


def half_lut(function: Function, domain: Range, *, extend: bool) -> Lut:
    """Outside the table the function goes on straight if `extend` is set, and else holds."""
    largest = float(np.finfo(np.float16).max)

    def entries(x: Array) -> Array:
        return np.clip(_defined(function, x, domain), -largest, largest)

    lo, le = _grids(entries, domain, finest=-100)
    slopes = np.diff(entries(lo.knots))[[0, -1]] / 2.0**lo.shift * extend
    under, over = (Slope(scale=int(bits)) for bits in half_bits(slopes))
    return _lut(
        lo, le, lambda knots: half_bits(entries(knots)), lambda x: int(np.float32(x).view(np.uint32)), under, over
    )


def straight_beyond(function: Function) -> Range | None:
    """A range outside which the function is a straight line, as most activations are, so that fp16 needs no data."""
    for reach in _STRAIGHT_FROM:
        ends, step = np.array([-reach, reach]), np.array([-reach, reach]) / (_LO_CELLS / 2)
        beyond = [ends * factor for factor in (1.1, 1.5, 3, _FAR / reach)]
        with np.errstate(invalid="ignore"):
            slopes = (function(ends) - function(ends - step)) / step
            if all(np.allclose(function(ends) + slopes * (x - ends), function(x), 1e-3, 1e-3) for x in beyond):
                return Range(-reach, reach)
    return None


def half_bits(values: Array | float) -> Array:
    return np.asarray(values, np.float16).view(np.int16)


def _defined(function: Function, x: Array, domain: Range) -> Array:
    """A table is wider than its domain, and may reach where the function has no value."""
    results = function(x)
    return np.nan_to_num(np.where(np.isnan(results), function(np.clip(x, domain.low, domain.high)), results))


def _grids(function: Function, domain: Range, finest: int) -> tuple[_Grid, _Grid]:
    shift = max(finest, math.floor(math.log2(max(domain.high - domain.low, 1e-20) / _LO_CELLS)))
    # Knots are multiples of the step, so that a bend at zero is one of them.
    while (lo := _Grid(math.floor(domain.low / 2.0**shift) * 2.0**shift, shift, _LO_CELLS)).end < domain.high:
        shift += 1
    x = np.linspace(lo.start, lo.end, _LO_CELLS * _SAMPLES_PER_CELL, endpoint=False).reshape(_LO_CELLS, -1)
    wanted, counted = function(x.ravel()).reshape(x.shape), (x >= domain.low) & (x <= domain.high)

    def errors(grid: _Grid) -> Array:
        """For each of LO's cells."""
        return np.asarray((np.square(np.interp(x, grid.knots, function(grid.knots)) - wanted) * counted).sum(axis=1))

    coarse, options = errors(lo), []
    for zoom in _ZOOMS:
        if shift - zoom >= finest:
            covered = _LE_CELLS >> zoom
            gains = np.convolve(
                coarse - errors(_Grid(lo.start, shift - zoom, _LO_CELLS << zoom)), np.ones(covered), "valid"
            )
            options.append((gains.max(), _Grid(float(lo.knots[gains.argmax()]), shift - zoom, _LE_CELLS)))
    return lo, max(options, key=lambda option: option[0])[1]


def _lut(
    lo: _Grid,
    le: _Grid,
    entries: Function,
    bound: Callable[[float], int],
    under: Slope = _LEVEL,
    over: Slope = _LEVEL,
) -> Lut:
    return Lut(
        lo=tuple(map(int, entries(lo.knots))),
        lo_index=lo.shift,
        lo_start=bound(lo.start),
        lo_end=bound(lo.end),
        lo_underflow=under,
        lo_overflow=over,
        le=tuple(map(int, entries(le.knots))),
        le_index=le.shift,
        le_start=bound(le.start),
        le_end=bound(le.end),
        hybrid_priority=Table.LE,
    )

"""Asks the cycle model what a way of running a layer costs, on hardware layers that have sizes and nothing else."""

import math

import numpy as np

from dlakit import native
from dlakit.base.arrays import ceil_div
from dlakit.graph.ops import Pair, Window
from dlakit.nvdla.compiler.problems import Cut, Problem
from dlakit.nvdla.compiler.target import Target
from dlakit.nvdla.hardware.layouts import surface_count
from dlakit.nvdla.hardware.pixels import PIXEL_FORMATS
from dlakit.nvdla.simulator.layers import Convolution, Cube, Image, Operands, Pdp, Pipeline, Port, Sdp
from dlakit.nvdla.timing import LayerEstimate, estimate_layers

# The model's host and memory are ideal. These charges, in cycles, keep a choice from counting on that: one for the
# interrupt of each tile, and one for each beat on the bus.
_INTERRUPT_CHARGE = 500
_BEAT_CHARGE = 0.25
# An engine has two register groups, so after the first two tiles the timing repeats in pairs.
_TILES_TIMED = 4
_PORT = Port("", "", "")
_PLAIN, _WITH_TABLE = native.Sdp(), native.Sdp(ew=native.Elementwise())


def tile_count(problem: Problem, size: Pair) -> int:
    return math.prod(map(ceil_div, problem.output_size, size))


def convolution_cost(problem: Problem, cut: Cut) -> float:
    """Of all the blocks like this one."""
    count = tile_count(problem, cut.size)
    first = _tile(problem, cut, reuses_weights=False)
    later = _tile(problem, cut, reuses_weights=True) if cut.banks.resident and count > 1 else first
    total = count * problem.blocks
    layers = [later if index % count else first for index in range(min(total, _TILES_TIMED))]
    estimate = estimate_layers(problem.target.config, layers, overlapping=problem.overlaps)
    costs = [_charged(problem.target, layer) for layer in estimate.layers]
    # All were timed at the size of the largest.
    share = math.prod(problem.output_size) / (count * math.prod(cut.size))
    return (sum(costs) + (total - len(costs)) * sum(costs[-2:]) / 2) * share


def pooling_cost(target: Target, channels: int, window: Window, input_size: Pair, output_size: Pair) -> float:
    """From memory to memory."""
    source, destination = (_features(target, channels, size) for size in (input_size, output_size))
    layer = Pipeline(None, None, _pooling(window, source, destination, input_size))
    return _charged(target, estimate_layers(target.config, [layer]).total)


def _charged(target: Target, layer: LayerEstimate) -> float:
    beats = (layer.read_bytes + layer.written_bytes) * 8 / target.config.bus_bits
    return layer.cycles + _INTERRUPT_CHARGE + beats * _BEAT_CHARGE


def _tile(problem: Problem, cut: Cut, *, reuses_weights: bool) -> Pipeline:
    target, window, (rows, columns) = problem.target, problem.window, cut.size
    fetched = (problem.fetched(0, rows), problem.fetched(1, columns))
    computed = (problem.computed(0, rows), problem.computed(1, columns))
    source, image = _features(target, problem.channels, fetched), None
    if problem.image:
        source = Cube(_PORT, "dram", 0, source.dtype, 1, *fetched, problem.channels)
        image = Image(PIXEL_FORMATS[0], 0, True, (), (0, 0), 0, cut.merged_rows)
    convolution = Convolution(
        sources=(source,),
        weights=Cube(_PORT, "dram", 0, source.dtype, 1, 1, 1, problem.weight_bytes // target.itemsize),
        dtype=source.dtype,
        input_shape=(problem.channels, *fetched),
        weight_shape=problem.weight_shape,
        output_size=computed,
        stride=window.stride,
        dilation=window.dilation,
        padding=window.pad_before,
        pad_value=0,
        truncate=0,
        nan_to_zero=False,
        converter=None,
        image=image,
        entries_per_slice=problem.entries(columns),
        data_banks=cut.banks.data,
        weight_banks=cut.banks.weights,
        reuses_data=False,
        reuses_weights=reuses_weights,
        keeps_data=False,
        keeps_weights=cut.banks.resident,
        unreleased_slices=0,
    )
    result, output = (_features(target, problem.kernels, size) for size in (computed, cut.size))
    sdp = Sdp(
        source=None,
        shape=(problem.kernels, *computed),
        dtype=source.dtype,
        arithmetic=_WITH_TABLE if problem.has_table else _PLAIN,
        operands=(Operands("bn", ("alu",), result),) if problem.has_operand else (),
        destinations=() if problem.pool else (output,),
    )
    return Pipeline(convolution, sdp, _pooling(problem.pool, None, output, computed) if problem.pool else None)


def _pooling(window: Window, source: Cube | None, destination: Cube, size: Pair) -> Pdp:
    splits = ((size[1], destination.width),)
    return Pdp(source, destination, "max", window.kernel, window.stride, window.pad_before, (0, 0), (), False, splits)


def _features(target: Target, channels: int, size: Pair) -> Cube:
    dtype = np.dtype(np.int8 if target.quantized else np.float16)
    return Cube(_PORT, "dram", 0, dtype, surface_count(target.config, channels, target.itemsize), *size, target.atom)

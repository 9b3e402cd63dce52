"""Runs the float graph over calibration data, once, and keeps only summaries of what it sees."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from dlakit.base.arrays import ceil_div
from dlakit.base.errors import CalibrationError
from dlakit.base.progress import track
from dlakit.data.datasets import DataSet
from dlakit.devices import CPU, Device
from dlakit.executor import Executor
from dlakit.graph import ops
from dlakit.graph.composite import inline
from dlakit.graph.core import Graph, Node
from dlakit.graph.parameters import Store
from dlakit.quantize.equalisation import ChannelPeaks
from dlakit.quantize.histogram import Histogram
from dlakit.quantize.rounding import WindowStatistics
from dlakit.quantize.tables import Range

_MOST_ROWS = 1024
_FEWEST_ROWS = 64
# Within those bounds, a sample is as large as this many values of all the tensors together allow.
_SAMPLE_VALUES = 2**31


@dataclass(frozen=True)
class Measurements:
    ranges: Mapping[str, Range]
    windows: Mapping[str, WindowStatistics] = field(default_factory=dict)
    """By the output of each convolution."""
    peaks: Mapping[str, ChannelPeaks] = field(default_factory=dict)


def sample_for(graph: Graph, data: DataSet) -> DataSet:
    """A seeded sample, smaller for a larger network."""
    if not len(data):
        raise CalibrationError("the calibration data has no rows. Give a few dozen typical inputs.")
    values = sum(math.prod(shape) for shape in graph.shapes.values())
    return data.sample(min(_MOST_ROWS, max(_FEWEST_ROWS, _SAMPLE_VALUES // values)))


def measure(
    graph: Graph,
    store: Store,
    data: DataSet,
    *,
    clipped: Collection[str] = (),
    whole: Collection[str] = (),
    by_channel: Collection[str] = (),
    convolutions: Collection[Node] = (),
    device: Device = CPU,
) -> Measurements:
    """Finds the range of least error for each tensor in `clipped`, and the full range for each in `whole`.

    The graph's inputs are the data set's, in order; they may have other names.
    """
    executor = Executor(inline(graph), store, device)
    histograms = {name: Histogram() for name in (*clipped, *whole)}
    peaks = {name: ChannelPeaks(graph.shapes[name][1]) for name in by_channel}
    windows: dict[str, WindowStatistics] = {}
    readers: dict[str, list[WindowStatistics]] = {}
    for node in convolutions:
        assert isinstance(node.op, ops.Conv)
        windows[node.output] = WindowStatistics(node.op, graph.shapes[node.inputs[0]][1], len(data))
        readers.setdefault(node.inputs[0], []).append(windows[node.output])

    rows = min(data.batch_rows, executor.rows_at_once)
    for batch in track(data.batches(rows), "Calibrating", ceil_div(len(data), rows)):
        for name, tensor in executor.tensors(dict(zip(graph.inputs, batch.values(), strict=True))):
            if name in histograms:
                histograms[name].add(tensor)
                _require_finite(graph, name, histograms[name].extremes)
            if name in peaks:
                peaks[name].add(tensor)
            for statistics in readers.get(name, ()):
                statistics.add(tensor)
    ranges = {name: found.extremes if name in whole else found.best_range() for name, found in histograms.items()}
    return Measurements(ranges, windows, peaks)


def with_headroom(seen: Range, count: int) -> Range:
    """The range of a few values says little of the next one's, so it grows by up to half."""
    factor = 1 + min(0.5, 2 / math.sqrt(count))
    return Range(seen.low * factor, seen.high * factor)


def _require_finite(graph: Graph, tensor: str, extremes: Range) -> None:
    if not math.isfinite(extremes.high - extremes.low):
        where = graph.producers[tensor].layer if tensor in graph.producers else "the input"
        raise CalibrationError(
            f"{where} gives NaN or infinity on the calibration data, which no scale can hold. "
            "Check its weights, and that the data is preprocessed as the model expects."
        )

"""Cuts a pass into tiles that fit the registers, the convolution buffer and the PDP's line buffer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from dlakit.base.arrays import Shape, ceil_div
from dlakit.graph import ops
from dlakit.graph.core import Node
from dlakit.graph.ops import Pair, Window
from dlakit.nvdla.compiler.blocks import Block, channel_blocks, group_starts, pixel_channels
from dlakit.nvdla.compiler.passes import SdpPass, UnitPass
from dlakit.nvdla.compiler.target import MAX_FETCHED_ROWS, MAX_SIZE, Target
from dlakit.nvdla.hardware import buffer
from dlakit.nvdla.hardware.layouts import weight_bytes

# What it costs to program and start an operation, as bus cycles.
_START_CYCLES = 400
# Overlapping pool windows make neighbouring tiles compute the same rows. Fusing is worth this much of that.
_MOST_RECOMPUTED = 1.1


@dataclass(frozen=True)
class Span:
    """What some outputs read along one axis: real inputs, and the padding on either side."""

    taken: range
    before: int = 0
    after: int = 0


def span(window: Window, axis: int, outputs: range, size: int) -> Span:
    first = outputs[0] * window.stride[axis] - window.pad_before[axis]
    end = first + (len(outputs) - 1) * window.stride[axis] + window.extent(axis)
    return Span(range(max(first, 0), min(end, size)), max(0, -first), max(0, end - size))


@dataclass(frozen=True)
class Banks:
    data: int
    weights: int
    resident: bool
    """Whether all the weights are in the buffer at once, so that the next tile can use them again."""


@dataclass(frozen=True)
class Tile:
    """A part of a pass's output. A convolution's also has the channels that it reads, and its share of the buffer."""

    channels: range
    rows: range
    columns: range
    inputs: range = range(0)
    banks: Banks | None = None


@dataclass(frozen=True)
class _Problem:
    """One dense block of a convolution, with the pooling that follows it on the fly."""

    target: Target
    channels: int
    kernels: int
    window: Window
    pool: Window | None
    input_size: Pair
    output_size: Pair
    image: bool

    def computed(self, axis: int, outputs: int) -> int:
        """The most convolution results along an axis for a tile with that many outputs."""
        whole = self.window.positions(axis, self.input_size[axis])
        return min(whole, (outputs - 1) * self.pool.stride[axis] + self.pool.kernel[axis]) if self.pool else outputs

    def fetched(self, axis: int, outputs: int) -> int:
        reach = (self.computed(axis, outputs) - 1) * self.window.stride[axis] + self.window.extent(axis)
        return reach if self.image and axis else min(reach, self.input_size[axis])

    def most(self, axis: int, fetched: int) -> int:
        """The most outputs along an axis that so many inputs are sure to serve."""
        fetched = min(fetched, MAX_SIZE if axis else MAX_FETCHED_ROWS)
        whole = self.output_size[axis]
        if self.fetched(axis, whole) <= fetched and self.computed(axis, whole) <= MAX_SIZE:
            return whole
        computed = (fetched - self.window.extent(axis)) // self.window.stride[axis] + 1
        return max(0, (computed - self.pool.kernel[axis]) // self.pool.stride[axis] + 1 if self.pool else computed)


def window_of(node: Node) -> Window:
    return node.op.window if isinstance(node.op, ops.Conv | ops.Pool) else Window()


def kernel_sources(node: Node, channels: int) -> tuple[Sequence[int], int]:
    """The first input channel of each kernel, and how many each reads."""
    if isinstance(node.op, ops.Gather):
        return node.op.indices, 1
    assert isinstance(node.op, ops.Conv)
    reach = channels // node.op.groups
    return group_starts(node.op.channels, node.op.groups, reach), reach


def slice_entries(target: Target, width: int, channels: int, image: bool) -> int:
    """Buffer entries for a row of the input. In image mode, `width` takes in the padding."""
    entries = buffer.image_entries_per_slice if image else buffer.entries_per_slice
    return entries(target.config, width, channels, target.itemsize)


def tile_pass(step: SdpPass | UnitPass, shapes: Mapping[str, Shape], target: Target, image: bool) -> list[Tile]:
    _, channels, height, width = shapes[step.output]
    if isinstance(step, SdpPass) and step.conv:
        tiles = []
        for block, problem in _problems(step, shapes, target, image):
            choice = _choose(problem)
            assert choice, f"lowering left {step.conv.layer} too large for the buffer"
            (rows, columns), banks = choice
            parts = product(_cuts(height, rows), _cuts(width, columns))
            tiles += [Tile(block.kernels, *part, block.inputs, banks) for part in parts]
        return tiles
    window = window_of(step.node) if isinstance(step, UnitPass) else Window()
    rows, columns = ((MAX_SIZE - window.kernel[axis]) // window.stride[axis] + 1 for axis in (0, 1))
    if isinstance(step, UnitPass) and isinstance(step.node.op, ops.Pool):
        columns = buffer.max_pooled_width(window.kernel[0], window.stride[0])
    depths = [range(start, min(start + MAX_SIZE, channels)) for start in range(0, channels, MAX_SIZE)]
    return [Tile(*part) for part in product(depths, _cuts(height, rows), _cuts(width, columns))]


def by_atom(tile: Tile, target: Target) -> list[Tile]:
    channels = tile.channels
    return [
        replace(tile, channels=channels[start : start + target.atom]) for start in range(0, len(channels), target.atom)
    ]


def pools_on_the_fly(step: SdpPass, shapes: Mapping[str, Shape], target: Target, image: bool) -> bool:
    """Whether the pass's convolution can feed its pooling directly, and gains by it."""
    for _, problem in _problems(step, shapes, target, image):
        choice = _choose(problem)
        if not choice:
            return False
        share = 1.0
        for axis, outputs in enumerate(choice[0]):
            whole = problem.output_size[axis]
            share *= sum(problem.computed(axis, len(cut)) for cut in _cuts(whole, outputs)) / problem.computed(
                axis, whole
            )
        if share > _MOST_RECOMPUTED:
            return False
    return True


def _problems(
    step: SdpPass, shapes: Mapping[str, Shape], target: Target, image: bool
) -> Iterator[tuple[Block, _Problem]]:
    assert step.conv
    (_, channels, height, width), output = shapes[step.source], shapes[step.output]
    window, pool = window_of(step.conv), window_of(step.pool) if step.pool else None
    for block in channel_blocks(target, *kernel_sources(step.conv, channels)):
        depth = pixel_channels(channels) if image else len(block.inputs)
        yield (
            block,
            _Problem(target, depth, len(block.kernels), window, pool, (height, width), (output[2], output[3]), image),
        )


@lru_cache(maxsize=1024)
def _choose(problem: _Problem) -> tuple[Pair, Banks] | None:
    """The tile size and the split of the buffer that move the fewest bytes."""
    target, config = problem.target, problem.target.config
    kernel = (problem.channels, *problem.window.kernel)
    all_weights = weight_bytes(config, (problem.kernels, *kernel), target.itemsize)
    resident = buffer.weight_banks(config, all_weights)
    kernel_bytes = kernel[0] * kernel[1] * kernel[2] * target.itemsize
    streaming = buffer.min_weight_banks(config, problem.kernels, kernel_bytes, target.itemsize)
    height, width = problem.output_size
    widest = min(width, problem.most(1, MAX_SIZE))
    if problem.pool:
        widest = min(widest, buffer.max_pooled_width(problem.pool.kernel[0], problem.pool.stride[0]))
    widths = {width} if problem.image else {ceil_div(width, count) for count in range(1, width + 1)}

    options = []
    for reserved, columns in product({max(resident, streaming), streaming}, widths):
        entries = slice_entries(target, problem.fetched(1, columns), problem.channels, problem.image)
        rows = problem.most(0, max(0, buffer.max_slices(config, entries, config.banks - reserved)))
        if rows and columns <= widest:
            rows = ceil_div(height, ceil_div(height, rows))
            count = ceil_div(height, rows) * ceil_div(width, columns)
            data = buffer.data_banks(config, entries, problem.fetched(0, rows))
            banks = Banks(data, config.banks - data, config.banks - data >= resident)
            per_tile = entries * problem.fetched(0, rows) * config.entry_bytes + _START_CYCLES * config.bus_bits // 8
            cost = count * per_tile + all_weights * (1 if banks.resident else count)
            options.append(((cost, -columns, -rows), ((rows, columns), banks)))
    return min(options, key=lambda option: option[0])[1] if options else None


def _cuts(size: int, most: int) -> list[range]:
    """As few pieces as will do, and as even, so that none is a sliver."""
    count = ceil_div(size, most)
    return [range(size * index // count, size * (index + 1) // count) for index in range(count)]

"""Chooses a convolution's tile size, its split of the buffer, and whether its weights stay there between tiles."""

from collections.abc import Iterator
from functools import lru_cache

from dlakit.base.arrays import ceil_div
from dlakit.graph.ops import Pair
from dlakit.nvdla.compiler.costs import convolution_cost, tile_count
from dlakit.nvdla.compiler.problems import Banks, Cut, Problem
from dlakit.nvdla.compiler.target import MAX_SIZE
from dlakit.nvdla.hardware import buffer

# About the model's own error. More tiles, or fetching the weights again, must gain more than this.
_WORTHWHILE = 1.01
# A tile's start, as the bytes that the bus could have moved in that time. It only shortlists the widths.
_START_CYCLES = 400


@lru_cache(maxsize=4096)
def best_cut(problem: Problem) -> tuple[Cut, float] | None:
    """The cut and its cost, or None if no tile fits."""
    costs = {cut: convolution_cost(problem, cut) for cut in dict.fromkeys(_cuts(problem))}
    if not costs:
        return None
    limit = min(costs.values()) * _WORTHWHILE

    def plainness(cut: Cut) -> tuple[int, bool, float]:
        count = tile_count(problem, cut.size)
        return count, count > 1 and not cut.banks.resident, costs[cut]

    cut = min((cut for cut, cost in costs.items() if cost <= limit), key=plainness)
    return cut, costs[cut]


def _cuts(problem: Problem) -> Iterator[Cut]:
    """The weights get room for all of them, for two kernel groups or for one, and the input gets the rest."""
    config, itemsize = problem.target.config, problem.target.itemsize
    kernel_bytes = problem.channels * problem.window.kernel[0] * problem.window.kernel[1] * itemsize
    one_group = buffer.min_weight_banks(config, problem.kernels, kernel_bytes, itemsize)
    whole = max(one_group, buffer.weight_banks(config, problem.weight_bytes))
    two_groups = buffer.weight_banks(config, 2 * config.group_kernels(itemsize) * kernel_bytes)
    two_groups = max(one_group, min(whole, two_groups))
    # Another block's weights can then arrive while these are in use.
    most = whole * min(problem.blocks, 2)
    merged = _merged_rows(problem)
    for least, wanted in dict.fromkeys([(whole, most), (two_groups, two_groups), (one_group, two_groups)]):
        for held in (1, 2) if problem.overlaps else (1,):
            for size in _sizes(problem, config.banks - least, held):
                data = buffer.data_banks(config, problem.entries(size[1]), held * problem.fetched(0, size[0]))
                weights = min(wanted, config.banks - data)
                yield Cut(size, Banks(config.banks - weights, weights, weights >= whole), merged)


def _sizes(problem: Problem, banks: int, held: int) -> Iterator[Pair]:
    """Tiles of which so many inputs fit the banks at once. With two, the next is fetched behind the MACs."""
    config, (height, width) = problem.target.config, problem.output_size
    widest = min(width, problem.most(1, MAX_SIZE))
    if problem.pool:
        widest = min(widest, buffer.max_pooled_width(problem.pool.kernel[0], problem.pool.stride[0]))
    tallest = []
    for columns in [width] if problem.image else _even_sizes(width):
        rows = problem.most(0, max(0, buffer.max_slices(config, problem.entries(columns), banks) // held))
        if rows and columns <= widest:
            tallest.append((ceil_div(height, ceil_div(height, rows)), columns))
            if rows == height and problem.window.kernel[1] > 1:
                break
    if not tallest:
        return

    def traffic(size: Pair) -> int:
        fetched = problem.entries(size[1]) * problem.fetched(0, size[0]) * config.entry_bytes
        return tile_count(problem, size) * (fetched + _START_CYCLES * config.bus_bits // 8)

    fewest = min(tallest, key=lambda size: tile_count(problem, size))
    for rows, columns in dict.fromkeys([fewest, min(tallest, key=traffic)]):
        yield rows, columns
        # No MAC runs until the first tile is in, so a smaller one starts sooner.
        for parts in (2, 4) if held > 1 else ():
            fetching = problem.entries(columns) * problem.fetched(0, rows) * config.entry_bytes * 8 / config.bus_bits
            if fetching > parts * _START_CYCLES:
                yield ceil_div(height, ceil_div(height, ceil_div(rows, parts))), columns


def _even_sizes(whole: int) -> Iterator[int]:
    """The sizes of 1, 2, 3 and more even parts, each once."""
    count = 1
    while (size := ceil_div(whole, count)) > 1:
        yield size
        count = ceil_div(whole, size - 1)
    yield 1


def _merged_rows(problem: Problem) -> int:
    """In image mode, two or four short rows of a kernel can lie side by side in the MAC array."""
    if not (problem.image and problem.target.quantized):
        return 1
    (height, width), stride = problem.window.kernel, problem.window.stride[1]
    room = problem.target.config.atomic_c // (problem.channels * max(width, stride))
    return max(rows for rows in (1, 2, 4) if rows == 1 or rows <= min(room, 2 * height - 1))

"""Gives each region that a loadable uses an address, and works out which ones never change."""

from collections.abc import Iterator
from dataclasses import dataclass

from dlakit.base.arrays import round_up
from dlakit.base.errors import UnsupportedError
from dlakit.base.limits import DEVICE_MEMORY
from dlakit.nvdla.loadable.descriptors import Bdma, Conv, Memory
from dlakit.nvdla.loadable.reader import AcceleratorTask, CpuTask, Loadable, cubes

PAGE = 4096


@dataclass(frozen=True)
class Placed:
    address: int
    size: int
    spaces: tuple[str, ...]
    """The ports through which it is reached: dram, sram or both."""
    constant: bool


def place_regions(loadable: Loadable, base: int = 16 * PAGE) -> dict[int, Placed]:
    """By region. A page is left free after each, so that an access beyond one does not land in the next."""
    spaces: dict[int, set[str]] = {}
    written = set()
    for region, memory, writes in _uses(loadable):
        spaces.setdefault(region, set()).add("sram" if memory == Memory.SRAM else "dram")
        if writes:
            written.add(region)
    placed, address = {}, base
    for region in sorted(spaces):
        allocation = loadable.regions[region]
        # NVIDIA's compiler counts on its runtime's whole pages. Ours does not, and is held to that.
        size = allocation.size if loadable.metadata else round_up(allocation.size, PAGE)
        placed[region] = Placed(address, size, tuple(sorted(spaces[region])), region not in written)
        address += round_up(size, PAGE) + PAGE
    DEVICE_MEMORY.check(address, f"the memory map of {loadable.name}", UnsupportedError)
    return placed


def _uses(loadable: Loadable) -> Iterator[tuple[int, int, bool]]:
    """Each use of a region: its index, the kind of memory, and whether it is written."""
    for binding in (*loadable.inputs, *loadable.outputs):
        yield binding.region, Memory.DRAM, True
    for address, memory, writes in _addressed(loadable):
        if address >= 0 and memory != Memory.FLY:
            yield loadable.addresses[address].memory, memory, writes
    for task in loadable.metadata.host_tasks if loadable.metadata else ():
        yield from ((tensor.region, Memory.DRAM, False) for tensor in task.inputs)
        yield from ((tensor.region, Memory.DRAM, True) for tensor in task.outputs)


def _addressed(loadable: Loadable) -> Iterator[tuple[int, int, bool]]:
    for task in loadable.tasks:
        if isinstance(task, CpuTask):
            for step in task.operations:
                yield from ((step.src.address, Memory.DRAM, False), (step.dst.address, Memory.DRAM, True))
        for operation in task.operations if isinstance(task, AcceleratorTask) else ():
            if isinstance(operation, Bdma):
                for transfer in operation.transfers:
                    yield from ((transfer.src, operation.src_memory, False), (transfer.dst, operation.dst_memory, True))
            for name, cube in cubes(operation):
                if cube.address >= 0:
                    yield cube.address, cube.memory, name == "dst" and not isinstance(operation, Conv)

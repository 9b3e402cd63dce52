"""Drives a loadable through the registers once, and keeps what the chip made of them."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from dlakit.backend.memory import Memory
from dlakit.base.arrays import Array
from dlakit.base.errors import UnsupportedError
from dlakit.base.limits import LAYER_DATA
from dlakit.base.notices import notice
from dlakit.nvdla.driver.scheduler import Driver
from dlakit.nvdla.hardware.configs import Config
from dlakit.nvdla.loadable import descriptors
from dlakit.nvdla.loadable.container import DamagedError
from dlakit.nvdla.loadable.cpu import CpuOperation
from dlakit.nvdla.loadable.descriptors import Engine, Operation
from dlakit.nvdla.loadable.reader import AcceleratorTask, Allocation, CpuTask, Loadable, OnnxTask
from dlakit.nvdla.runtime import cpu
from dlakit.nvdla.runtime.host import HostStage
from dlakit.nvdla.runtime.memory_map import Placed, place_regions
from dlakit.nvdla.simulator.bus import ChipBus
from dlakit.nvdla.simulator.chip import Chip
from dlakit.nvdla.simulator.layers import Bdma, Cdp, Layer, Pipeline, Rubik

Stage = tuple[Layer, ...] | CpuOperation | HostStage


@dataclass(frozen=True)
class Plan:
    loadable: Loadable
    config: Config
    placed: dict[int, Placed]
    memory: Memory
    """As it is before the first run."""
    stages: tuple[Stage, ...]
    """In the order in which they complete. A fused chain is the layers that its registers decoded to."""


def make_plan(loadable: Loadable, config: Config, device: str = "cpu") -> Plan:
    """Refuses whatever the hardware would not run. Layers that fall back to the host run on `device`."""
    placed = place_regions(loadable)
    for probe in loadable.metadata.probes if loadable.metadata else ():
        if probe.tensor.region not in placed:
            raise DamagedError(f"it keeps {probe.tensor.name!r} in a region that no layer uses")
    memory = Memory(mapped_only=True)
    for region, place in placed.items():
        for space in place.spaces:
            memory.map(place.address, _initial(loadable.regions[region], place), space, place.constant)

    def address_of(index: int) -> int:
        entry = loadable.addresses[index]
        # Only a cube on the fly, whose address nothing uses, can name a region that was not placed.
        return placed[entry.memory].address + entry.offset if entry.memory in placed else 0

    chip = Chip(config, memory, execute=False)
    driver = Driver(config, ChipBus(chip), address_of)
    stages: list[Stage] = []
    for number, task in enumerate(loadable.tasks):
        if isinstance(task, AcceleratorTask):
            done = len(chip.layers)
            chains = list(driver.run(task, partial(_describe, loadable, config, number)))
            stages += _share_out(chip.layers[done:], [task.operations[chain[0]] for chain in chains])
        elif isinstance(task, CpuTask):
            for operation in task.operations:
                _check_cpu_operation(operation, loadable, placed)
            stages += task.operations
        else:
            assert isinstance(task, OnnxTask)
            stages.append(HostStage(task, config, device, loadable.name))
    return Plan(loadable, config, placed, memory, tuple(stages))


def fill(data: Array, allocation: Allocation) -> None:
    for offset, piece in allocation.contents:
        data[offset : offset + len(piece)] = np.frombuffer(piece, np.uint8)


def _share_out(layers: list[Layer], heads: list[Operation]) -> Iterator[tuple[Layer, ...]]:
    """The layers of each chain, given its first operation.

    Independent chains may start in another order than they are waited for, but each engine takes its own in turn.
    """
    started: defaultdict[Engine, deque[Layer]] = defaultdict(deque)
    for layer in layers:
        started[_first_engine(layer)].append(layer)
    for head in heads:
        count = len(head.transfers) if isinstance(head, descriptors.Bdma) else 1
        yield tuple(started[head.ENGINE].popleft() for _ in range(count))


def _first_engine(layer: Layer) -> Engine:
    if isinstance(layer, Pipeline):
        return Engine.CONV if layer.convolution else Engine.SDP if layer.sdp else Engine.PDP
    return {Bdma: Engine.BDMA, Cdp: Engine.CDP, Rubik: Engine.RUBIK}[type(layer)]


def _initial(allocation: Allocation, place: Placed) -> Array:
    if place.constant and len(allocation.contents) == 1 and len(allocation.contents[0][1]) == place.size:
        return np.frombuffer(allocation.contents[0][1], np.uint8)
    data = np.zeros(place.size, np.uint8)
    fill(data, allocation)
    return data


def _describe(loadable: Loadable, config: Config, number: int, index: int) -> str:
    task = loadable.tasks[number]
    assert isinstance(task, AcceleratorTask)
    layers = ", ".join(loadable.layer_names()[number][index])
    engine = task.operations[index].ENGINE.name
    where = f"operation {index} of task {number} ({f'{layers}; ' if layers else ''}{engine})"
    return f"{loadable.name} cannot run on {config.name}, at {where}"


def _check_cpu_operation(operation: CpuOperation, loadable: Loadable, placed: dict[int, Placed]) -> None:
    src = operation.src
    if src.dtype != operation.dst.dtype or not (src.channels and src.height and src.width):
        raise DamagedError(f"its {operation.kind} has an empty input, or one of another type than its result")
    # With strides of zero, the memory does not bound it.
    size = src.channels * src.height * src.width
    LAYER_DATA.check(size, f"the input of a {operation.kind} in {loadable.name}", UnsupportedError)
    for buffer in (src, operation.dst):
        entry = loadable.addresses[buffer.address]
        if entry.offset + buffer.offset + cpu.extent(operation, buffer) > placed[entry.memory].size:
            raise DamagedError(f"its {operation.kind} reaches beyond region {entry.memory}")
    if operation.kind == "softmax" and src.height * src.width > 1:
        notice(
            f"{loadable.name} has a softmax over {src.height} x {src.width} positions, and NVIDIA's runtime computes "
            "only the first; so does dlakit for this file. Compile the model with dlakit compile --allow-fallback."
        )

"""A loadable, or some of its layers, as a test for NVIDIA's RTL benches."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dlakit.backend.export.firmware import refuse_host_layers
from dlakit.backend.export.folder import Export
from dlakit.backend.export.memory_map import PAGE, Addresses, MemoryMap
from dlakit.base.arrays import round_up
from dlakit.base.errors import OptionError, UnsupportedError
from dlakit.nvdla.export.layout import Layout, host_layers
from dlakit.nvdla.export.sequence import Recorder, record
from dlakit.nvdla.export.trace_files import Span, Trace, cfg_files, txn_files
from dlakit.nvdla.loadable.descriptors import Conv, Operation
from dlakit.nvdla.loadable.reader import AcceleratorTask, CpuTask, chain_as_task
from dlakit.nvdla.runtime.machine import Machine
from dlakit.nvdla.runtime.plan import Plan
from dlakit.nvdla.runtime.program import NvdlaProgram
from dlakit.nvdla.simulator.layers import Cube

DEFAULT_BASES = {"memory": 0x8000_0000, "sram": 0x5000_0000}
# The first release's bench tells its two memories apart by the top four bits of an address.
_V1_WINDOW = 1 << 28
_LINE = 64


@dataclass(frozen=True)
class _Stage:
    """A fused chain of operations, or with none a host layer."""

    place: tuple[int, int]
    """Its task, and its first operation there."""
    operations: tuple[Operation, ...]
    names: tuple[str, ...]


def make_trace(
    program: NvdlaProgram, addresses: Addresses, *, name: str, layer: str | None, buffers: list[bytes]
) -> Export:
    plan = program._plan
    config, loadable = plan.config, plan.loadable
    memory = MemoryMap(addresses, DEFAULT_BASES, config.name, config.address_bits)
    layout = Layout(plan, memory)
    if config.v1:
        _check_v1_windows(memory)
    stages = list(_stages(plan))
    if layer is None:
        chosen = _whole(plan, stages)
        tasks = [task for task in loadable.tasks if isinstance(task, AcceleratorTask)]
    else:
        chosen = _one_layer(loadable.name, stages, layer)
        tasks = [chain_as_task(stages[number].operations) for number in chosen]
    layers = [each for number in chosen if isinstance(stage := plan.stages[number], tuple) for each in stage]
    written = [cube for each in layers for cube in each.writes]
    touched = _ranges(plan, [*written, *(cube for each in layers for cube in each.reads)])
    machine, initial = Machine(plan), []
    for done in machine.run_by_stage(buffers):
        if done == chosen[0] - 1:
            initial = _spans(plan, layout, machine, touched)
        if done == chosen[-1]:
            break
    trace = Trace(
        config=config,
        titles=[f"{name} on {config.name}", *dict.fromkeys(each for number in chosen for each in stages[number].names)],
        accesses=record(config, tasks, layout.address_of),
        initial=initial,
        expected=_spans(plan, layout, machine, _ranges(plan, written)),
    )
    return Export(txn_files(trace) if config.v1 else cfg_files(trace, name), memory)


def _check_v1_windows(memory: MemoryMap) -> None:
    for area in (*memory.areas, *filter(None, [memory.sram])):
        flag = "sram" if area is memory.sram else "memory"
        start = DEFAULT_BASES[flag]
        if area.address < start or area.end > start + _V1_WINDOW:
            raise OptionError(
                f"nv_full's test bench cannot reach {area}: that memory is {start:#x} to {start + _V1_WINDOW:#x}. "
                "Leave the base addresses out, or export a smaller network."
            )


def _stages(plan: Plan) -> Iterator[_Stage]:
    """One for each of the plan's, in the same order."""
    recorder = Recorder(plan.config, lambda _: 0)
    for number, (task, names) in enumerate(zip(plan.loadable.tasks, plan.loadable.layer_names(), strict=True)):
        if isinstance(task, AcceleratorTask):
            for chain in recorder.run(task):
                yield _Stage((number, chain[0]), tuple(task.operations[index] for index in chain), names[chain[0]])
        else:
            for index in range(len(task.operations) if isinstance(task, CpuTask) else 1):
                yield _Stage((number, index), (), names[index])


def _whole(plan: Plan, stages: Sequence[_Stage]) -> range:
    """All but the softmaxes at the end, since a bench has no CPU."""
    file, way_out = plan.loadable.name, "Export the accelerator's layers one at a time, with --layer."
    refuse_host_layers(file, host_layers(plan.loadable), way_out)
    numbers = [number for number, stage in enumerate(stages) if stage.operations]
    if not numbers:
        raise UnsupportedError(f"{file} has no layer for the accelerator, so there is nothing for a trace to test.")
    chosen = range(numbers[-1] + 1)
    refuse_host_layers(file, _on_host(stages, chosen), way_out)
    return chosen


def _one_layer(file: str, stages: Sequence[_Stage], layer: str) -> range:
    numbers = [number for number, stage in enumerate(stages) if layer in stage.names]
    if not numbers and layer.isdecimal() and len(layer) < 10 and int(layer) < len(stages):
        numbers = [sorted(range(len(stages)), key=lambda number: stages[number].place)[int(layer)]]
    if not numbers:
        close = difflib.get_close_matches(layer, {name for stage in stages for name in stage.names}, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise OptionError(
            f"{file} has no layer {layer!r}.{hint} Give a name from the table of layers in dlakit inspect, or the "
            f"number of a row there, from 0 to {len(stages) - 1}."
        )
    chosen = range(_without_reuse(stages, numbers[0], numbers[-1]), numbers[-1] + 1)
    for name in _on_host(stages, chosen):
        raise UnsupportedError(f"{name} of {file} runs on the host, which a trace cannot test. Choose another --layer.")
    return chosen


def _without_reuse(stages: Sequence[_Stage], first: int, last: int) -> int:
    """Goes back until no convolution counts on what an earlier one left in the buffer."""
    waiting = False
    for number in range(last, -1, -1):
        for operation in stages[number].operations:
            if isinstance(operation, Conv):
                waiting = bool(operation.data_reuse or operation.weight_reuse)
        if number <= first and not waiting:
            return number
    return 0


def _on_host(stages: Sequence[_Stage], chosen: range) -> list[str]:
    return [", ".join(stages[number].names) or f"layer {number}" for number in chosen if not stages[number].operations]


def _ranges(plan: Plan, cubes: Iterable[Cube]) -> list[tuple[int, int, int]]:
    """The regions that the cubes lie in, each with a start and an end: in whole lines, and joined where close."""
    by_page = {
        page: region
        for region, place in plan.placed.items()
        for page in range(place.address // PAGE, round_up(place.address + place.size, PAGE) // PAGE)
    }
    spans = set()
    for cube in cubes:
        region = by_page[cube.address // PAGE]
        start = cube.address - plan.placed[region].address
        spans.add((region, start - start % _LINE, round_up(start + cube.span, _LINE)))
    joined: list[tuple[int, int, int]] = []
    for region, start, end in sorted(spans):
        if joined and joined[-1][0] == region and start <= joined[-1][2] + PAGE:
            _, start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((region, start, end))
    return joined


def _spans(plan: Plan, layout: Layout, machine: Machine, ranges: Iterable[tuple[int, int, int]]) -> list[Span]:
    """What the ranges hold now."""
    return [
        Span(
            plan.placed[region].spaces[0],
            layout.regions[region] + start,
            machine.regions[region][start:end].tobytes().ljust(end - start, b"\0"),
        )
        for region, start, end in ranges
    ]

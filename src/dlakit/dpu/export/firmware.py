"""A DPU program as firmware."""

import math
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files

from dlakit.backend.export import c_text as c
from dlakit.backend.export.firmware import Firmware, Step, View, dense, refuse_host_layers
from dlakit.backend.export.memory_map import Addresses, MemoryMap, Packer
from dlakit.dpu import registers as reg
from dlakit.dpu.architecture import STATED_BY_AN_ELF
from dlakit.dpu.fixed_point import HALF_UP
from dlakit.dpu.network import HostOperator, Network, Placed, Value, dense_strides
from dlakit.dpu.program import DpuProgram, Job
from dlakit.native.dpu_operations import REGIONS

DEFAULT_BASES = {"vivado": 0x8F00_0000, "vitis": 0x8000_0000}
_DEFAULT_MEMORY = 0x3800_0000
_DRIVER = "dla_dpu.c"
_RENAMING = ("identity", "reshape", "reshape-fix", "flatten", "squeeze")


def make_firmware(program: DpuProgram, addresses: Addresses, register_map: str, file: str) -> Firmware:
    network, layout = program._network, reg.REGISTER_MAPS[register_map]
    operators = [step for step in network.steps if isinstance(step, HostOperator)]
    # A constant matters only to an operator that is refused anyway, or as a reshape's shape.
    outputs = {value.name for value in network.outputs}
    operators = [operator for operator in operators if operator.kind != "const" or operator.output.name in outputs]
    refuse_host_layers(
        file,
        (str(operator) for operator in operators if not _in_firmware(operator)),
        "Compile the model without those operators, and do their work in your own code.",
    )
    defaults = {"register": DEFAULT_BASES[register_map], "memory": _DEFAULT_MEMORY}
    memory = MemoryMap(addresses, defaults, "the DPU", reg.ADDRESS_BITS)
    window = memory.place_registers(layout.size)
    # The first pass finds the areas' sizes, and the second has their addresses.
    sized = _Schedule(program, {"weights": 0, "workspace": 0, "instructions": 0})
    bases = {
        name: memory.place(name, packer.size if name == "workspace" else packer.contents()).address
        for name, packer in sized.packers.items()
    }
    schedule = _Schedule(program, bases)
    logits = schedule.views[program._logits.name] if program._logits else None
    return Firmware(
        memory=memory,
        registers=window,
        inputs=[replace(schedule.views[tensor.name], layout=tensor.layout) for tensor in program.inputs],
        outputs=[replace(schedule.views[tensor.name], layout=tensor.layout) for tensor in program.outputs],
        steps=schedule.steps,
        logits=logits,
        identity=reg.FINGERPRINT,
        rounds_half_up=True,
        driver=(_DRIVER, (files("dlakit.dpu.export") / _DRIVER).read_bytes()),
        macros=_macros(network, layout) | {"DPU_JOBS": "{ \\\n    " + ", \\\n    ".join(schedule.jobs) + "}"},
        cpu="aarch64",
    )


def _in_firmware(operator: HostOperator) -> bool:
    if not operator.inputs:
        return False
    source, result = operator.inputs[0], operator.output
    if operator.kind == "softmax":
        rank, axis = len(source.shape), operator.attributes.get("axis", -1)
        return (
            result.dtype.kind == "f"
            and axis in range(-rank, rank)
            and math.prod(source.shape[axis:]) == source.shape[axis]
        )
    if operator.kind == "float2fix":
        return bool(operator.attributes.get("round_mode", HALF_UP) == HALF_UP)
    unchanged = (source.dtype, source.fix_point) == (result.dtype, result.fix_point)
    return operator.kind == "fix2float" or (operator.kind in _RENAMING and unchanged)


class _Schedule:
    """Gives every tensor a dense buffer, which is a part of the DPU's own region wherever that is safe."""

    def __init__(self, program: DpuProgram, bases: Mapping[str, int]) -> None:
        self._bases = bases
        self.packers = {name: Packer() for name in bases}
        self.views: dict[str, View] = {}
        self.steps: list[Step] = []
        self.jobs: list[str] = []
        for step in program._steps:
            if isinstance(step, Job):
                self._add_job(step)
            elif step.kind != "const":
                self._add_operator(step)
        for value in program._network.inputs:
            self._buffer(value)

    def _allocate(self, area: str, size: int, contents: bytes = b"") -> int:
        return self._bases[area] + self.packers[area].add(size, (0, contents))

    def _buffer(self, value: Value) -> View:
        if value.name not in self.views:
            self.views[value.name] = _dense(value, self._allocate("workspace", value.size))
        return self.views[value.name]

    def _add_job(self, job: Job) -> None:
        subgraph = job.subgraph
        regions = {
            region: self._allocate("weights", size, subgraph.constants[region])
            if region in subgraph.constants
            else self._allocate("workspace", size)
            for region, size in subgraph.sizes.items()
        }
        written = {region for routine in job.routines for region in routine.stream.written}
        for placed in subgraph.inputs:
            view = _placed(placed, regions)
            # An ELF's layers write over its input, which has to last for another run.
            if view.mappings or placed.region in written or placed.value.name in self.views:
                self._move(self._buffer(placed.value), view)
            else:
                self.views[view.name] = view
        bases = c.braces(c.unsigned(regions.get(region, 0)) for region in range(REGIONS))
        for code in subgraph.code:
            self.steps.append(Step("accelerate", len(self.jobs)))
            self.jobs.append(c.braces((c.unsigned(self._allocate("instructions", len(code), code)), bases)))
        for placed in subgraph.outputs:
            view = _placed(placed, regions)
            if view.mappings:
                self._move(view, self._buffer(placed.value))
            else:
                self.views[view.name] = view

    def _add_operator(self, operator: HostOperator) -> None:
        source = self._buffer(operator.inputs[0])
        if operator.kind in _RENAMING:
            self.views[operator.output.name] = _dense(operator.output, source.address)
        elif operator.kind == "softmax":
            classes = source.shape[operator.attributes.get("axis", -1)]
            self.steps.append(Step("softmax", classes, source, self._buffer(operator.output)))
        else:
            self.steps.append(Step("convert", 0, source, self._buffer(operator.output)))

    def _move(self, source: View, result: View) -> None:
        self.steps.append(Step("convert" if source.mappings or result.mappings else "copy", 0, source, result))


def _dense(value: Value, address: int) -> View:
    return dense(value.name, address, value.shape, value.dtype, value.scale)


def _placed(placed: Placed, regions: Mapping[int, int]) -> View:
    view, shape = _dense(placed.value, regions[placed.region] + placed.offset), placed.value.shape
    if all(
        size == 1 or given == tight
        for size, given, tight in zip(shape, placed.strides, dense_strides(shape), strict=True)
    ):
        return view
    axes = tuple(zip(shape, placed.strides, strict=True))
    return replace(view, size=placed.end - placed.offset, layout="strided", mappings=(axes,))


def _macros(network: Network, layout: reg.RegisterMap) -> dict[str, str]:
    numbers = {
        "FINGERPRINT": network.architecture.fingerprint,
        "FINGERPRINT_MASK": STATED_BY_AN_ELF if network.format == "elf" else 2**64 - 1,
        "START": layout.start,
        "BUS": layout.bus,
        "BUS_SETTING": reg.BUS_SETTING,
        "CODE": layout.code,
        "BASES": layout.first_base,
        "CLEAR": layout.clear,
    }
    if layout is reg.VITIS:
        names = ("DONE", "IDLE", "GLOBAL_ENABLE", "KERNEL_ENABLE", "KERNEL_STATUS")
        numbers |= {name: getattr(reg, name) for name in names}
    else:
        numbers |= {name: getattr(reg, name) for name in ("RESET", "INTERRUPT_MASK", "INTERRUPT_RAW")}
        numbers["CODE_SHIFT"] = layout.code_shift
    return {"DPU_VITIS": str(int(layout is reg.VITIS))} | {f"DPU_{name}": c.unsigned(n) for name, n in numbers.items()}

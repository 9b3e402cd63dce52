"""Chooses every tensor's scale and zero point, from calibration data, a table or the model's own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dlakit.base.errors import CalibrationError
from dlakit.data.datasets import DataSet
from dlakit.graph import ops
from dlakit.graph.composite import Curve
from dlakit.graph.core import Graph, GraphBuilder, Layer, Node
from dlakit.graph.parameters import Store
from dlakit.nvdla.compiler.passes import SdpPass, UnitPass, reads
from dlakit.nvdla.compiler.planning import Plan
from dlakit.nvdla.compiler.views import inverse_steps
from dlakit.quantize.calibration import Measurements, measure, sample_for
from dlakit.quantize.derivation import derive_ranges, grid_range, is_known, unknown_causes
from dlakit.quantize.encoding import Encoding
from dlakit.quantize.rounding import WindowStatistics
from dlakit.quantize.tables import Range, Table, match_table

STEP_COUNTS = 256
_TABLE_COUNTS = 2**16
# In a smaller tensor a channel stands for a class or so, and may be silent on all the calibration data.
_FEWEST_EQUALISED_PIXELS = 16


@dataclass(frozen=True)
class Scales:
    encodings: Mapping[str, Encoding]
    """For every tensor in memory, and the result of every pass. In fp16 they are all 1 and 0."""
    ranges: Mapping[str, Range]
    """For every tensor of the lowered graph; infinite where nothing is known."""
    windows: Mapping[str, WindowStatistics]


def choose_scales(plan: Plan, store: Store, source: DataSet | Table | None, pixels: Mapping[str, Range]) -> Scales:
    """`pixels` has the range that pictures can give each input, which a sample of them may not reach."""
    lowered, schedule = plan.lowered, plan.schedule
    if isinstance(source, DataSet):
        found = _calibrate(plan, store, source)
        from_pictures = {name: pixels[name] for name in pixels if source.columns[name].pictures}
        found = replace(found, ranges={**found.ranges, **_by_cube(plan, from_pictures)})
    else:
        entries = match_table(source, lowered.source) if source else {}
        found = Measurements(_by_cube(plan, entries))
    given = {**({} if source or plan.target.quantized else lowered.assumed), **found.ranges}
    given |= {name: grid_range(pin) for name, pin in schedule.pins.items()}
    named = {view.cube for view in lowered.views.values()}
    ranges = derive_ranges(lowered.graph, store, given, averages=lowered.averages, named=named)
    if not plan.target.quantized:
        return Scales(dict.fromkeys(schedule.shapes, Encoding()), ranges, {})

    _require_ranges(plan, ranges, source)
    encodings = dict.fromkeys(schedule.floats, Encoding())
    for name in _stored(plan):
        grid = schedule.grids[name]
        if pin := schedule.pins.get(grid):
            encodings[name] = Encoding(pin.scale, pin.zero_point)
        else:
            values = ranges[schedule.copies.get(grid, grid)]
            if grid in lowered.graph.producers:
                values = ranges[last_pooled(lowered.graph, grid)]
            encodings[name] = Encoding.covering(values, symmetric=grid in schedule.symmetric)
    for step in schedule.passes:
        if isinstance(step, SdpPass) and step.operand in schedule.wide:
            encodings[step.operand] = _constant_encoding(step, ranges, encodings[step.result])
    for tensor, peaks in found.peaks.items():
        if (gains := peaks.gains(ranges[last_pooled(lowered.graph, tensor)])) is not None:
            for name in (name for name in encodings if schedule.grids[name] == tensor):
                encodings[name] = replace(encodings[name], gains=gains)
                for reader in (node for node in lowered.graph.consumers[name] if node.output in found.windows):
                    found.windows[reader.output].rescale(gains)
    return Scales(encodings, ranges, found.windows)


def _equalisable(plan: Plan) -> list[str]:
    """The results of convolutions that only other convolutions read, at most through pooling."""
    schedule = plan.schedule
    fixed = {*schedule.symmetric, *schedule.pins, *(schedule.grids[name] for name in schedule.aliases)}
    for step in schedule.passes:
        if isinstance(step, SdpPass) and step.conv and isinstance(step.conv.op, ops.Conv):
            fixed.update([schedule.grids[step.operand]] if step.operand else [])
        elif not (isinstance(step, UnitPass) and isinstance(step.node.op, ops.Pool)):
            fixed.update(schedule.grids[name] for name in reads(step))
    plain = (step for step in schedule.passes if isinstance(step, SdpPass) and not (step.operand or step.curve))
    results = (step.result for step in plain if step.conv and schedule.grids[step.result] not in fixed)
    return [name for name in results if math.prod(schedule.shapes[name][2:]) >= _FEWEST_EQUALISED_PIXELS]


def _constant_encoding(step: SdpPass, ranges: Mapping[str, Range], result: Encoding) -> Encoding:
    """16 bits, but no finer than the unit that the SDP adds in."""
    scale = ranges[step.operand or ""].magnitude / (2**15 - 1)
    unit = unit_for(step, ranges, result)
    return Encoding((scale or 1.0) if step.combination == "mul" else max(scale, unit / step.operand_gain))


def unit_for(step: SdpPass, ranges: Mapping[str, Range], result: Encoding) -> float:
    """About what one count between the SDP's stages should stand for."""
    looked_up = ranges[step.curve.inputs[0]].magnitude if step.curve else 0.0
    return looked_up / _TABLE_COUNTS or result.scale / STEP_COUNTS


def _stored(plan: Plan) -> list[str]:
    """The tensors that are int8 at some point."""
    results = [step.result for step in plan.schedule.passes if isinstance(step, SdpPass)]
    return [name for name in (*plan.schedule.complete, *results) if name not in plan.schedule.floats]


def _table_inputs(plan: Plan) -> list[str]:
    """The tensors that the SDP looks up. They never reach memory, but their ranges say what the tables must cover."""
    curves = (step.curve for step in plan.schedule.passes if isinstance(step, SdpPass))
    return [curve.inputs[0] for curve in curves if curve]


def last_pooled(graph: Graph, tensor: str) -> str:
    """The tensor whose range is all that this one needs: clipping before a maximum is the same as clipping after."""
    while (reader := graph.sole_consumer(tensor)) and isinstance(reader.op, ops.Pool) and reader.op.kind == "max":
        tensor = reader.output
    return tensor


def _by_cube(plan: Plan, entries: Mapping[str, Range]) -> dict[str, Range]:
    """Where several source tensors are one cube, as round a dropout, the first with an entry counts."""
    ranges: dict[str, Range] = {}
    for name in plan.lowered.source.shapes:
        if name in entries and name in plan.lowered.views:
            ranges.setdefault(plan.lowered.views[name].cube, entries[name])
    return ranges


def _calibrate(plan: Plan, store: Store, data: DataSet) -> Measurements:
    lowered, schedule, graph = plan.lowered, plan.schedule, _fed_as_the_model_is(plan)
    whole = set(_table_inputs(plan))
    units = [step for step in schedule.passes if isinstance(step, UnitPass)]
    if not plan.target.quantized:
        whole.update(step.source for step in units if isinstance(step.node.op, ops.Lrn))
        return measure(graph, store, sample_for(lowered.source, data), whole=whole) if whole else Measurements({})
    # What is computed gets measured. What is only moved or pooled takes its range from that.
    moved = (ops.Slice, ops.Reshape, ops.Concat, ops.Pool, ops.Gather, ops.Constant, ops.Softmax)
    producers = lowered.graph.producers
    computed = [name for name in _stored(plan) if name in producers and not isinstance(producers[name].op, moved)]
    # Clipping an input would lose what the user gave, and clipping a result would make the best classes tie.
    ends = {schedule.grids[name] for name in schedule.outputs}
    ends.update(schedule.grids[step.source] for step in units if isinstance(step.node.op, ops.Softmax))
    whole.update(lowered.graph.inputs, (name for name in computed if schedule.grids[name] in ends))
    whole.update(step.source for step in units if isinstance(step.node.op, Curve) and step.source in computed)
    pooled = {name: last_pooled(lowered.graph, name) for name in computed}
    clipped = [pooled[name] for name in computed if name not in whole]
    whole.update(
        [*(name for name in computed if pooled[name] != name), *(pooled[name] for name in whole & set(pooled))]
    )
    convolutions = [
        node for node in lowered.graph.nodes if isinstance(node.op, ops.Conv) and node.output not in lowered.averages
    ]
    return measure(
        graph,
        store,
        sample_for(lowered.source, data),
        clipped=clipped,
        whole=whole,
        by_channel=_equalisable(plan),
        convolutions=convolutions,
    )


def _fed_as_the_model_is(plan: Plan) -> Graph:
    """The lowered graph, behind nodes that turn the source model's inputs into its cubes."""
    lowered, builder = plan.lowered, GraphBuilder()
    for name, view in zip(lowered.source.inputs, lowered.inputs, strict=True):
        layer = Layer(name, "Input")
        tensor = builder.add_input(f"{view.cube}/given", lowered.source.shapes[name])
        for index, step in enumerate(inverse_steps(view.steps, lowered.graph.shapes[view.cube])):
            tensor = builder.add(Node(layer, step, (tensor,), f"{view.cube}/{index}"))
        builder.add(Node(layer, ops.Identity(), (tensor,), view.cube))
    for node in lowered.graph.nodes:
        builder.add(node)
    return builder.finish(lowered.graph.outputs)


def _require_ranges(plan: Plan, ranges: Mapping[str, Range], source: DataSet | Table | None) -> None:
    lowered, schedule = plan.lowered, plan.schedule
    grids = (schedule.grids[name] for name in _stored(plan))
    needed = [schedule.copies.get(name, name) for name in grids if name not in schedule.pins]
    missing = {name for name in (*needed, *_table_inputs(plan)) if not is_known(ranges[name])}
    if not missing:
        return
    if not isinstance(source, Table):
        raise CalibrationError(
            "int8 needs the range of each layer's values, and no calibration was given. Pass --calibrate with a few "
            "dozen typical inputs, or --calibration-table with NVIDIA's or TensorRT's table."
        )
    named = {view.cube: name for name, view in reversed(list(lowered.views.items()))}
    causes = unknown_causes(lowered.graph, ranges, missing, averages=lowered.averages, named=named)
    producers = lowered.source.producers
    tensors = [named[cube] for cube in causes]
    names = [str(producers[name].layer) if name in producers else f"the input {name}" for name in tensors]
    raise CalibrationError(
        f"{source.source} has no entry for {', '.join(names)}, and int8 needs a scale there. "
        "Add one to the table, check that the table is this model's, or pass --calibrate with data instead."
    )


def source_ranges(plan: Plan, store: Store, scales: Scales, source: DataSet | Table | None) -> dict[str, Range]:
    """A range for the source graph's tensors, as a table for NVIDIA's compiler must have: even for folded ones."""
    graph, views = plan.lowered.source, plan.lowered.views
    used = {name: scales.ranges[view.cube] for name, view in views.items() if is_known(scales.ranges[view.cube])}
    if isinstance(source, DataSet):
        others = [name for name in graph.shapes if name not in used and name in graph.producers]
        others = [name for name in others if not isinstance(graph.producers[name].op, ops.Constant)]
        return {**measure(graph, store, sample_for(graph, source), whole=others).ranges, **used}
    return {**(match_table(source, graph) if source else {}), **used}

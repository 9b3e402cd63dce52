"""Turns a graph made for a batch of N rows into the graph of one row."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dlakit.base.arrays import Shape, shape_text
from dlakit.base.errors import UnsupportedError
from dlakit.graph import ops
from dlakit.graph.core import Graph, GraphBuilder, Node
from dlakit.graph.parameters import Derived, Store
from dlakit.graph.rows import BROADCASTING, working_axes


class _Place(NamedTuple):
    """Where the batch is in a tensor. A reshape may merge it with other axes; those before it then make up `outer`."""

    axis: int
    outer: int = 1


def single_row(graph: Graph, store: Store | None) -> Graph:
    """Follows the batch through every node, as a factor of one axis, and divides it out."""
    sizes = {graph.shapes[name][0] for name in graph.inputs}
    if len(sizes) > 1:
        listed = ", ".join(f"{name} is {shape_text(graph.shapes[name])}" for name in graph.inputs)
        raise UnsupportedError(
            f"the first axis of every input must be the batch, but {listed}. Give the inputs the same first size."
        )
    rows = sizes.pop()
    if rows == 1:
        return graph
    places = dict.fromkeys(graph.inputs, _Place(0))
    builder = GraphBuilder({name: (1, *graph.shapes[name][1:]) for name in graph.inputs})
    for node in graph.nodes:
        if not any(name in places for name in node.inputs):
            builder.add(node)
            continue
        place = _place_after(node, graph, places, rows)
        if place is None:
            raise _mixes_rows(node, rows)
        places[node.output] = place
        axis, shape = place.axis, graph.shapes[node.output]
        if isinstance(node.op, ops.Reshape):
            node = replace(node, op=ops.Reshape((-1, *_divided(shape, axis, rows)[1:])))
        inputs = list(node.inputs)
        for index, name in enumerate(inputs):
            own_axis = axis - len(shape) + len(graph.shapes[name])
            if name not in places and own_axis >= 0 and graph.shapes[name][own_axis] > 1:
                constant = _first_row(graph.producers[name], own_axis, rows, store)
                if constant is None or place.outer > 1:
                    raise _mixes_rows(node, rows)
                inputs[index] = constant.output if constant.output in builder.shapes else builder.add(constant)
        builder.add(replace(node, inputs=tuple(inputs)))
    return builder.finish(graph.outputs)


def _place_after(node: Node, graph: Graph, places: dict[str, _Place], rows: int) -> _Place | None:
    """Where the batch is in the node's output, or None if the node does not keep the rows apart."""
    op, result = node.op, graph.shapes[node.output]
    varying = [(graph.shapes[name], places[name]) for name in node.inputs if name in places]
    shape, (axis, outer) = varying[0]
    if isinstance(op, ops.Transpose):
        return _Place(op.axes.index(axis), outer)
    if isinstance(op, ops.Reshape):
        for index, size in enumerate(result):
            share, rest = divmod(math.prod(shape[:axis]) * outer, math.prod(result[:index]))
            if share and not rest and size % (share * rows) == 0:
                return _Place(index, share)
        return None
    if len({(place.axis - len(own), place.outer) for own, place in varying}) > 1 or axis in working_axes(node, shape):
        return None
    if isinstance(op, BROADCASTING):
        return _Place(axis + len(result) - len(shape), outer)
    if isinstance(op, ops.Reduce) and not op.keep_axes:
        return _Place(axis - sum(reduced < axis for reduced in op.axes), outer)
    return _Place(axis, outer)


def _first_row(constant: Node, axis: int, rows: int, store: Store | None) -> Node | None:
    """A constant that repeats for every row, cut to one."""
    if not isinstance(constant.op, ops.Constant) or store is None:
        return None
    parameter = constant.parameters["value"]
    parts = np.split(parameter.value(store).reshape(constant.op.shape), rows, axis)
    if any(not np.array_equal(part, parts[0]) for part in parts):
        return None
    shape = _divided(constant.op.shape, axis, rows)
    name = f"{constant.output}/row"
    value = Derived(name, shape, (parameter,), partial(np.take, indices=range(shape[axis]), axis=axis))
    return Node(constant.layer, ops.Constant(shape), (), name, {"value": value})


def _divided(shape: Shape, axis: int, rows: int) -> Shape:
    return (*shape[:axis], shape[axis] // rows, *shape[axis + 1 :])


def _mixes_rows(node: Node, rows: int) -> UnsupportedError:
    return UnsupportedError(
        f"{node.layer} works across the {rows} rows of the batch, and dlakit runs each row on its own. "
        "Correct the layer, or give the model a batch of 1 in its file."
    )

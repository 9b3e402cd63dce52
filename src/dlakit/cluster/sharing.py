"""Weight sharing: all the weights of a layer take one of a few values, so that each can be stored as an index."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from dlakit.base.arrays import FloatArray, ceil_div
from dlakit.base.progress import showing_progress, track
from dlakit.cluster._public import kmeans
from dlakit.graph import ops
from dlakit.graph.core import Graph, Layer
from dlakit.graph.parameters import Parameter, Store, literal

_SUMMARY_SIZE, _SUMMARY_TOLERANCE = 2**14, 2e-4
_STRETCHES_FOR_EACH_VALUE = 64
# A layer with this share of exact zeros was pruned, and they stay zero.
_PRUNED = 0.05


@dataclass(frozen=True)
class SharedLayer:
    users: list[Layer]
    """More than one where the model ties their weights."""
    weights: FloatArray
    values: int
    error: float
    """The L2 norm of the change, relative to that of the weights."""

    @property
    def index_bits(self) -> int:
        return (self.values - 1).bit_length()

    @property
    def size(self) -> int:
        """In bytes: a float32 codebook, and packed indices."""
        return 4 * self.values + ceil_div(self.index_bits * self.weights.size, 8)


def share_weights(graph: Graph, store: Store, values: int) -> tuple[Graph, list[SharedLayer]]:
    """The graph with the weights of its convolutions and dense layers replaced, and what became of each."""
    shared: dict[Parameter, SharedLayer] = {}
    nodes = []
    for node in track(graph.nodes, "Sharing weights"):
        if isinstance(node.op, ops.Conv | ops.ConvTranspose | ops.Dense):
            weight = node.parameters["weight"]
            if weight not in shared:
                with showing_progress(False):
                    shared[weight] = _share(weight.value(store), values)
            shared[weight].users.append(node.layer)
            parameters = {**node.parameters, "weight": literal(weight.name, shared[weight].weights)}
            node = dataclasses.replace(node, parameters=parameters)
        nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes)), list(shared.values())


def _share(weights: FloatArray, values: int) -> SharedLayer:
    ordered = np.sort(weights, axis=None)
    distinct = 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))
    if distinct <= values:
        return SharedLayer([], weights, distinct, 0)
    pruned = values > 2 and np.count_nonzero(weights) <= (1 - _PRUNED) * weights.size
    free, ordered = (weights != 0, ordered[ordered != 0]) if pruned else (np.ones(weights.shape, bool), ordered)
    start = _even_in_error(ordered, values - int(pruned))
    # Most steps are taken on a summary: the means of equal runs of the ordered weights.
    run = max(len(ordered) // max(_SUMMARY_SIZE, _STRETCHES_FOR_EACH_VALUE * values), 1)
    summary = (
        ordered[len(ordered) % run // 2 :][: len(ordered) // run * run].reshape(-1, run).mean(axis=1, keepdims=True)
    )
    rough = kmeans(summary, len(start), init=start[:, None], tolerance=_SUMMARY_TOLERANCE, threads=1)
    found = kmeans(weights[free][:, None], len(start), init=rough.centroids)
    result = np.zeros_like(weights)
    result[free] = found.centroids[found.assignments, 0]
    return SharedLayer([], result, values, float(np.sqrt(found.inertia / np.square(ordered, dtype=np.float64).sum())))


def _even_in_error(ordered: FloatArray, count: int) -> FloatArray:
    """Values as dense as the cube root of the weights' density, which is near the best, so few steps are left."""
    stretches = min(_STRETCHES_FOR_EACH_VALUE * count, len(ordered) - 1)
    # The cosine makes the stretches short in the tails, where the density changes fastest.
    ranks = np.unique(np.rint((1 - np.cos(np.linspace(0, np.pi, stretches + 1))) / 2 * (len(ordered) - 1))).astype(int)
    ends = ordered[ranks].astype(np.float64)
    shares = np.concatenate([[0], np.cumsum(np.cbrt(np.diff(ranks) * np.diff(ends) ** 2))])
    return np.asarray(np.interp((np.arange(count) + 0.5) / count * shares[-1], shares, ends), np.float32)

"""Tries the rewrites on each layer that falls back, and keeps those that help."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import groupby

from dlakit.backend.findings import SourceLayer
from dlakit.graph import ops
from dlakit.graph.core import Graph
from dlakit.graph.parameters import Store
from dlakit.jetson import rules
from dlakit.jetson.fix import arithmetic, movement, windows
from dlakit.jetson.fix.edit import CannotRewrite, Edit
from dlakit.jetson.platform import Platform
from dlakit.jetson.prediction import Verdict, judge_layers
from dlakit.jetson.rules import Rule

Rewrite = Callable[[Edit, SourceLayer], str]

# How often the nodes of a rewrite may be rewritten in turn.
_DEPTH = 4
_SPELLING = (arithmetic.spell_activation, arithmetic.spell_elementwise)
_SHUFFLING = (movement.drop_copy, movement.delay_flattening, movement.shuffle_by_convolution)
_PADDING = (windows.fold_padding, windows.pad_by_convolution)
_REWRITES: Mapping[Rule, tuple[Rewrite, ...]] = {
    **dict.fromkeys((rules.BUFFER, rules.KERNEL_GROUP), (windows.split_convolution,)),
    rules.PADDING: (windows.pad_separately,),
    rules.STRIDE: (windows.shorten_stride,),
    **dict.fromkeys((rules.DECONV_PADDING, rules.DECONV_PLAIN), (windows.plain_deconvolution,)),
    **dict.fromkeys((rules.POOL_WINDOW, rules.POOL_AVERAGE), (windows.shrink_pooling,)),
    rules.REDUCE: (windows.pool_globally,),
    rules.NO_RESIZE: (windows.upsample_by_deconvolution,),
    **dict.fromkeys((rules.LEAKY, rules.CLIP, rules.ABS, rules.SUBTRACT, rules.DIVIDE, rules.MINIMUM), _SPELLING),
    rules.CONCAT: (movement.drop_copy,),
    **dict.fromkeys((rules.NO_SLICE, rules.SLICE), (movement.cut_by_convolution,)),
    **dict.fromkeys((rules.NO_SHUFFLE, rules.SHUFFLE, rules.SHUFFLE_NEIGHBOUR), _SHUFFLING),
    rules.OPERATOR: (*_SPELLING, *_PADDING, *_SHUFFLING, movement.cut_by_convolution),
}


@dataclass(frozen=True)
class Change:
    layer: str
    change: str


class Search:
    """`taken` has the names in the ONNX file, which no new node may use."""

    def __init__(self, store: Store, platform: Platform, taken: Collection[str]) -> None:
        self.store, self.platform, self.taken = store, platform, set(taken)

    def run(self, graph: Graph) -> tuple[Graph, list[Change]]:
        changes = []
        for tensor in [verdict.source.output for verdict in judge_layers(graph, self.platform) if verdict.rule]:
            if tensor in graph.producers:
                name = graph.producers[tensor].layer.name
                graph, steps = self._improve(graph, tensor, name, _DEPTH)
                changes += [Change(name, "; ".join(dict.fromkeys(steps)))] if steps else []
        return graph, changes

    def _improve(self, graph: Graph, tensor: str, stem: str, depth: int) -> tuple[Graph, list[str]]:
        """Rewrites the layer that writes `tensor`, if that leaves fewer fallbacks, or as many and fewer subgraphs."""
        verdicts = judge_layers(graph, self.platform)
        verdict = next((verdict for verdict in verdicts if verdict.source.output == tensor), None)
        if not (depth and verdict and verdict.rule) or isinstance(verdict.source.nodes[0].op, ops.Dense):
            return graph, []
        for rewrite in _REWRITES.get(verdict.rule, ()):
            edit = Edit(graph, self.store, self.platform, stem, self.taken | {n.layer.name for n in graph.nodes})
            try:
                steps = [rewrite(edit, verdict.source)]
            except CannotRewrite:
                continue
            trial = edit.apply()
            added = {node.output for node in edit.nodes}
            for later in judge_layers(trial, self.platform):
                if later.rule and later.source.output in added:
                    trial, more = self._improve(trial, later.source.output, stem, depth - 1)
                    steps += more
            if _cost(judge_layers(trial, self.platform)) < _cost(verdicts):
                return trial, steps
        return graph, []


def _cost(verdicts: list[Verdict]) -> tuple[int, int]:
    runs = sum(on_dla for on_dla, _ in groupby(verdict.on_dla for verdict in verdicts))
    return sum(verdict.rule is not None for verdict in verdicts), runs

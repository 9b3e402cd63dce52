"""A first look at a new program against its float model, so that a badly quantised one never passes in silence."""

import numpy as np

from dlakit.backend.program import Program
from dlakit.base.errors import DataError
from dlakit.base.notices import notice
from dlakit.data.datasets import DataSet
from dlakit.executor import Executor
from dlakit.graph.core import Graph
from dlakit.graph.parameters import Store
from dlakit.graph.softmaxes import softmax_behind

_ROWS = 2
_WORRYING = 0.25


def spot_check(graph: Graph, store: Store, program: Program, data: DataSet) -> None:
    """Gives a notice for each output that is far from the float model's on a few of the calibration rows."""
    ends = {name: _judged_by(graph, name) for name in graph.outputs}
    part = graph.between((), ends.values())
    if not part.inputs:
        return
    executor = Executor(part, store)
    squares = {name: np.zeros(2) for name in ends.values()}
    for row in data.sample(_ROWS).batches(1):
        try:
            probes = program._probe(row)
        except DataError as error:
            notice(f"the program fails on its own calibration data: {error}")
            return
        for name, expected in executor.run(row).items():
            if name in probes:
                squares[name] += np.linalg.norm(probes[name].values - expected) ** 2, np.linalg.norm(expected) ** 2
    for output, name in ends.items():
        miss, size = np.sqrt(squares[name])
        if size and miss > _WORRYING * size:
            notice(
                f"the output {output!r} is {miss / size:.0%} off the float model's (relative L2) on the calibration "
                "data itself. dlakit compare shows which layer loses the accuracy."
            )


def _judged_by(graph: Graph, output: str) -> str:
    """An int8 softmax loses its small values whatever the scales are, so its input stands in for it."""
    softmax = softmax_behind(graph, output)
    return softmax.inputs[0] if softmax else output

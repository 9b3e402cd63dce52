from statistics import NormalDist

import numpy as np
import pytest

from dlakit.cluster.sharing import share_weights
from dlakit.graph import ops
from dlakit.graph.core import GraphBuilder, Layer, Node
from dlakit.graph.parameters import Parameter

QUANTILES = np.array([NormalDist().inv_cdf((rank + 0.5) / 90000) for rank in range(90000)], np.float32)
GAUSSIAN = np.random.default_rng(0).permutation(QUANTILES).reshape(300, 300)


def share(weights, values):
    """Two layers that are tied."""
    builder, parameters = GraphBuilder({"x": (1, 300)}), {"weight": Parameter("w", weights.shape)}
    for source, name in ("xa", "ab"):
        builder.add(Node(Layer(name, "Gemm"), ops.Dense(300), (source,), name, parameters))
    graph, (layer,) = share_weights(builder.finish(["b"]), {"w": weights}, values)
    for node in graph.nodes:
        np.testing.assert_array_equal(node.parameters["weight"].value({}), layer.weights)
    assert layer.values == len(np.unique(layer.weights))
    assert layer.error == pytest.approx(np.linalg.norm(layer.weights - weights) / np.linalg.norm(weights), rel=1e-4)
    return layer


@pytest.mark.parametrize(("values", "least_error"), [(2, 0.3634), (4, 0.1175), (16, 0.009497)])
def test_gaussian_weights_reach_the_lloyd_max_error(values, least_error):
    layer = share(GAUSSIAN, values)
    assert layer.error**2 == pytest.approx(least_error, rel=0.01)
    assert layer.size == 4 * values + 90000 * np.log2(values) / 8


def test_pruned_weights_stay_zero():
    pruned = np.where(np.abs(GAUSSIAN) > 1, GAUSSIAN, 0)
    layer = share(pruned, 8)
    assert layer.values == 8
    np.testing.assert_array_equal(layer.weights == 0, pruned == 0)


def test_weights_with_few_values_are_kept():
    layer = share(np.sign(np.rint(GAUSSIAN)), 16)
    assert (layer.values, layer.index_bits, layer.error) == (3, 2, 0)

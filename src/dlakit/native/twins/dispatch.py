"""Finds a layer's twin."""

from dlakit.native.layers import Convolution, Layer, Normalization, Pointwise, Pooling
from dlakit.native.twins.convolution import convolve
from dlakit.native.twins.normalization import normalize
from dlakit.native.twins.pointwise import pointwise
from dlakit.native.twins.pooling import pool


def run_twin(layer: Layer) -> None:
    match layer:
        case Convolution():
            convolve(layer)
        case Pointwise():
            pointwise(layer)
        case Pooling():
            pool(layer)
        case Normalization():
            normalize(layer)

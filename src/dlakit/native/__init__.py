"""The accelerators' arithmetic: C kernels, each with a NumPy twin."""

from dlakit.native.calls import Call, chain, prepare
from dlakit.native.layers import Convolution, Layer, Normalization, Pointwise, Pooling, input_conversion
from dlakit.native.paths import kernel_path
from dlakit.native.settings import Converter, Elementwise, Lut, Operand, Sdp, Slope, Stage, Table
from dlakit.native.weights import Weights

__all__ = [
    "Call",
    "Converter",
    "Convolution",
    "Elementwise",
    "Layer",
    "Lut",
    "Normalization",
    "Operand",
    "Pointwise",
    "Pooling",
    "Sdp",
    "Slope",
    "Stage",
    "Table",
    "Weights",
    "chain",
    "input_conversion",
    "kernel_path",
    "prepare",
]

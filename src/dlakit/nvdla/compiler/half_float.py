"""The SDP's and the CDP's numbers in fp16, where there are no scales and the operands are the layer's own."""

from functools import partial

import numpy as np

from dlakit.base.arrays import Array
from dlakit.base.errors import CalibrationError, UnsupportedError
from dlakit.graph import ops
from dlakit.graph.composite import Curve
from dlakit.graph.core import Layer, Node
from dlakit.graph.parameters import Store
from dlakit.nvdla.compiler import luts, settings
from dlakit.nvdla.compiler.passes import SdpPass, UnitPass
from dlakit.nvdla.compiler.planning import Plan
from dlakit.nvdla.compiler.scales import Scales
from dlakit.nvdla.compiler.settings import SdpSetting, StageSetting, constant_stage, rectifier
from dlakit.nvdla.compiler.target import LRN_REACH
from dlakit.nvdla.loadable.descriptors import Activation, Cdp, Cube, Lut, Per, Precision
from dlakit.quantize.derivation import curve_values, is_known
from dlakit.quantize.tables import Range

LARGEST = float(np.finfo(np.float16).max)
# Inputs may pass what calibration saw, and in fp16 that should not clip at once.
_TABLE_MARGIN = 1.5

_stage = partial(constant_stage, Precision.FP16)


def as_half(values: Array, layer: Layer) -> Array:
    largest = max(float(values.max()), -float(values.min()))
    if largest > LARGEST:
        raise UnsupportedError(
            f"{layer} has a weight or constant of {largest:g}, and fp16 holds at most {LARGEST:g}. "
            "Rescale the model, or pass --precision int8."
        )
    return values.astype(np.float16)


def sdp_setting(step: SdpPass, plan: Plan, scales: Scales, store: Store) -> SdpSetting:
    def bits(values: Array) -> Array:
        return as_half(values, step.layers[0]).view(np.int16)

    weights, first, second = None, rectifier(step.rectify_first), rectifier(step.rectify_second)
    if step.conv:
        kernels, offset = settings.kernels_and_bias(step, store)
        weights = as_half(kernels, step.conv.layer)
        bs = _stage(alu_operand=bits(offset) if offset.any() else None, activation=first)
    else:
        factor, offset = settings.affine_terms(step, store)
        bs = _stage(mul_operand=bits(factor) if (factor != 1).any() else None, activation=first)

    bn = StageSetting()
    if step.operand:
        per = Per.ELEMENT if plan.schedule.shapes[step.operand] == plan.schedule.shapes[step.result] else Per.CHANNEL
        bn = settings.tensor_stage(step, Precision.FP16, per)
    elif step.second and isinstance(step.second.op, ops.Clip):
        alu, bound = settings.clip_bound(step.second.op)
        bn = _stage(alu_operand=bits(np.clip(np.array(bound), -LARGEST, LARGEST)), alu=alu, activation=second)
    elif step.second:
        bn = _stage(mul_operand=bits(settings.negative_slopes(step.second, store)), activation=Activation.PRELU)
    elif step.affine and not step.conv:
        bn = _stage(alu_operand=bits(offset), activation=second)
    return SdpSetting(weights, bs, bn, _curve_lut(step.curve, scales, store) if step.curve else None)


def _curve_lut(node: Node, scales: Scales, store: Store) -> Lut:
    assert isinstance(node.op, Curve)
    function = partial(curve_values, node.op, store)
    if domain := luts.straight_beyond(function):
        return luts.half_lut(function, domain, extend=True)
    seen = scales.ranges[node.inputs[0]]
    if not is_known(seen):
        raise CalibrationError(
            f"{node.layer} runs through a table, and does not level off into a straight line, so even in fp16 the "
            "table needs the range of its input. Pass --calibrate with typical inputs, or --calibration-table."
        )
    return luts.half_lut(function, Range(seen.low * _TABLE_MARGIN, seen.high * _TABLE_MARGIN), extend=False)


def cdp_setting(step: UnitPass, scales: Scales, store: Store) -> Cdp:
    """An LRN, without its cubes."""
    op, seen = step.node.op, scales.ranges[step.source]
    assert isinstance(op, ops.Lrn)
    share = op.alpha / op.size
    most = op.size * (seen.magnitude * _TABLE_MARGIN) ** 2 if is_known(seen) else LRN_REACH * op.bias / abs(share or 1)

    def factor(squares: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray((op.bias + share * squares) ** -op.beta)

    lut = luts.half_lut(factor, Range(0, most), extend=False)
    return Cdp(
        src=Cube(), dst=Cube(), lut=lut, local_size=op.size, in_precision=Precision.FP16, out_precision=Precision.FP16
    )

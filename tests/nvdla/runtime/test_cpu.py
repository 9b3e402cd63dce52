import numpy as np

from dlakit.nvdla.loadable.cpu import CpuBuffer, CpuOperation
from dlakit.nvdla.runtime import cpu


def operation(kind, dtype, channels, width=1, **numbers):
    geometry = {
        "width": width,
        "height": 1,
        "channels": channels,
        "line_stride": 8 * width,
        "surface_stride": 8 * width,
    }
    buffer = CpuBuffer(address=0, offset=0, size=0, dtype=dtype, atom_bytes=8, **geometry)
    return CpuOperation(kind=kind, src=buffer, dst=buffer, **numbers)


def test_halves_round_ties_away_from_zero():
    values = np.array([2049, -2049, 2048.9, 2051, 2.0**-25, 1e6], np.float32)
    assert cpu.to_half(values).tolist() == [2050, -2050, 2048, 2052, 2.0**-24, np.inf]


def test_an_int8_softmax_truncates():
    result = np.zeros(3, np.uint8)
    cpu.softmax(operation("softmax", "int8", 3, out_scale=1 / 128), np.array([7, 7, 7], np.uint8), result)
    assert result.tolist() == [42] * 3


def test_power_truncates_saturates_and_leaves_spare_channels():
    source, result = np.zeros((2, 8), np.int8), np.full((2, 8), 99, np.int8)
    source[:, :2] = [[3, -5], [100, 0]]
    step = operation("power", "int8", 2, width=2, in_scale=0.5, out_scale=0.5, power=2.0, scale=2.0, shift=0.5)
    cpu.power(step, source.view(np.uint8).ravel(), result.view(np.uint8).ravel())
    assert result[:, :3].tolist() == [[24, 40, 99], [127, 0, 99]]

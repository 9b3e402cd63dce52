import numpy as np
import pytest

from dlakit.base.errors import UnsupportedError
from dlakit.nvdla.hardware.configs import CONFIGS
from dlakit.nvdla.loadable.descriptors import PixelFormat
from dlakit.nvdla.loadable.stored import StoredTensor

SMALL = CONFIGS["nv_small"]
CUBE = np.arange(1, 25, dtype=np.int8).reshape(3, 2, 4)


def tensor(**details):
    return StoredTensor(
        **{"name": "t", "region": 0, "channels": 3, "height": 2, "width": 4, "shape": (1, 24)} | details
    )


def test_steps_give_the_source_order_and_invert():
    steps = (("transpose", (0, 2, 3, 1)), ("reshape", (1, 8, 3)), ("transpose", (0, 2, 1)), ("reshape", (1, 3, 4, 2)))
    stored = tensor(steps=(*steps, ("transpose", (0, 3, 1, 2))))
    expected = CUBE.reshape(3, 4, 2).transpose(2, 0, 1).reshape(1, 24)
    np.testing.assert_array_equal(stored.to_source(CUBE), expected)
    np.testing.assert_array_equal(stored.to_cube(expected), CUBE)


def test_a_cube_inside_a_larger_one_leaves_its_neighbours_alone():
    stored, region = tensor(offset=8, line_stride=48, surface_stride=96), np.full(96, 255, np.uint8)
    stored.write(SMALL, region, CUBE)
    assert region[:16].tolist() == [255] * 8 + [1, 9, 17, 0, 0, 0, 0, 0]
    assert set(region[40:56]) == set(region[88:]) == {255}
    np.testing.assert_array_equal(stored.read(SMALL, region), CUBE)


@pytest.mark.parametrize(
    ("name", "first_pixel"), [("A8B8G8R8", [1, 9, 17, 0]), ("X8R8G8B8", [17, 9, 1, 0]), ("B8G8R8A8", [0, 1, 9, 17])]
)
def test_pixels_follow_their_format(name, first_pixel):
    stored, region = tensor(pixel_format=PixelFormat[name], line_stride=32), np.zeros(64, np.uint8)
    stored.write(SMALL, region, CUBE)
    assert region[:4].tolist() == first_pixel
    np.testing.assert_array_equal(stored.read(SMALL, region), CUBE)


def test_a_format_that_cannot_be_laid_out_is_named():
    with pytest.raises(UnsupportedError, match="t has int8 pixels in the format Y8_U8V8_N444"):
        tensor(pixel_format=PixelFormat.Y8_U8V8_N444, line_stride=32).write(SMALL, np.zeros(64, np.uint8), CUBE)


def test_a_scale_for_each_channel():
    stored = tensor(scale=(1.0, 0.5, 2.0), zero_point=1)
    real = stored.real(CUBE)
    assert real[0, ::8].tolist() == [0, 4, 32]
    np.testing.assert_array_equal(stored.quantized(real), CUBE)

"""The pixel formats of image mode."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PixelFormat:
    """The CDMA delivers channel `c` from component `order[c]` of a pixel, counted from the lowest address.

    A semi-planar format keeps the first component in one plane and the other two in a second.
    """

    name: str
    precision: str
    order: tuple[int, ...]

    @property
    def channels(self) -> int:
        return len(self.order)

    @property
    def semi_planar(self) -> bool:
        return self.channels == 3


# By the value of CDMA.D_DATAIN_FORMAT.PIXEL_FORMAT. The gap is the formats with 10-bit components packed in a word.
PIXEL_FORMATS = {
    0: PixelFormat("R8", "int8", (0,)),
    1: PixelFormat("R10", "int16", (0,)),
    2: PixelFormat("R12", "int16", (0,)),
    3: PixelFormat("R16", "int16", (0,)),
    4: PixelFormat("R16_I", "int16", (0,)),
    5: PixelFormat("R16_F", "fp16", (0,)),
    6: PixelFormat("A16B16G16R16", "int16", (0, 1, 2, 3)),
    7: PixelFormat("X16B16G16R16", "int16", (0, 1, 2, 3)),
    8: PixelFormat("A16B16G16R16_F", "fp16", (0, 1, 2, 3)),
    9: PixelFormat("A16Y16U16V16", "int16", (2, 1, 0, 3)),
    10: PixelFormat("V16U16Y16A16", "int16", (1, 2, 3, 0)),
    11: PixelFormat("A16Y16U16V16_F", "fp16", (2, 1, 0, 3)),
    12: PixelFormat("A8B8G8R8", "int8", (0, 1, 2, 3)),
    13: PixelFormat("A8R8G8B8", "int8", (2, 1, 0, 3)),
    14: PixelFormat("B8G8R8A8", "int8", (1, 2, 3, 0)),
    15: PixelFormat("R8G8B8A8", "int8", (3, 2, 1, 0)),
    16: PixelFormat("X8B8G8R8", "int8", (0, 1, 2, 3)),
    17: PixelFormat("X8R8G8B8", "int8", (2, 1, 0, 3)),
    18: PixelFormat("B8G8R8X8", "int8", (1, 2, 3, 0)),
    19: PixelFormat("R8G8B8X8", "int8", (3, 2, 1, 0)),
    26: PixelFormat("A8Y8U8V8", "int8", (2, 1, 0, 3)),
    27: PixelFormat("V8U8Y8A8", "int8", (1, 2, 3, 0)),
    28: PixelFormat("Y8___U8V8_N444", "int8", (0, 2, 1)),
    29: PixelFormat("Y8___V8U8_N444", "int8", (0, 1, 2)),
    30: PixelFormat("Y10___U10V10_N444", "int16", (0, 2, 1)),
    31: PixelFormat("Y10___V10U10_N444", "int16", (0, 1, 2)),
    32: PixelFormat("Y12___U12V12_N444", "int16", (0, 2, 1)),
    33: PixelFormat("Y12___V12U12_N444", "int16", (0, 1, 2)),
    34: PixelFormat("Y16___U16V16_N444", "int16", (0, 2, 1)),
    35: PixelFormat("Y16___V16U16_N444", "int16", (0, 1, 2)),
}

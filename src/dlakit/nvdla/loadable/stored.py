"""A tensor in the accelerator's memory, and the way between its bytes and the source model's shape."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dlakit.backend.tensors import dequantize, quantize
from dlakit.base.arrays import Array, FloatArray, Shape
from dlakit.base.errors import UnsupportedError
from dlakit.nvdla.hardware.configs import Config
from dlakit.nvdla.hardware.layouts import Buffer, store_feature, surface_count, unpack_feature
from dlakit.nvdla.loadable.descriptors import PixelFormat

Step = tuple[Literal["reshape", "transpose"], Shape]

_CHANNEL_OF = {"R": 0, "G": 1, "B": 2, "Y": 0, "U": 1, "V": 2, "A": 3, "X": 3}


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    """A feature cube, or pixels for image mode. A float32 one, which only the host can use, is dense CHW."""

    name: str
    region: int
    offset: int = 0
    channels: int
    height: int
    width: int
    line_stride: int = 0
    surface_stride: int = 0
    dtype: str = "int8"
    pixel_format: int = PixelFormat.FEATURE
    """Channels fill R, G, B and A in turn."""
    scale: float | tuple[float, ...] = 1.0
    """That of a probe or of a host task's operand may be one for each channel of the cube."""
    zero_point: int = 0
    shape: Shape
    """In the source model."""
    steps: tuple[Step, ...] = ()
    """What turns the 1 x C x H x W cube into the source model's order. A last reshape to `shape` is implied."""

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def cube(self) -> Shape:
        return self.channels, self.height, self.width

    @property
    def components(self) -> list[tuple[str, str]]:
        """Of a pixel, in the order of their addresses: each one's letter and its bits."""
        return re.findall(r"([RGBYUVAX])(\d+)", PixelFormat(self.pixel_format).name)[::-1]

    @property
    def has_plain_pixels(self) -> bool:
        """Whether it is one plane, of components of its own type."""
        whole = all(int(bits) == 8 * self.itemsize for _, bits in self.components)
        return bool(self.components) and whole and not PixelFormat(self.pixel_format).name.endswith("N444")

    def layout(self, config: Config) -> str:
        if self.pixel_format != PixelFormat.FEATURE:
            return f"NHWC {PixelFormat(self.pixel_format).name}"
        lanes = config.atom_channels(self.itemsize)
        return "NCHW" if self.dtype == "float32" else f"NC/{lanes}HW{lanes}"

    def extent(self, config: Config) -> int:
        """The number of bytes from its first to its last."""
        if self.dtype == "float32":
            return self.channels * self.height * self.width * self.itemsize
        if self.pixel_format != PixelFormat.FEATURE:
            return self.height * self.line_stride
        before_last_line = (surface_count(config, self.channels, self.itemsize) - 1) * self.surface_stride
        return before_last_line + (self.height - 1) * self.line_stride + self.width * config.atom_bytes

    def read(self, config: Config, region: Buffer) -> Array:
        """The stored cube, C x H x W, from the bytes of the whole region."""
        data = np.frombuffer(region, np.uint8)[self.offset :]
        if self.dtype == "float32":
            return np.ndarray(self.cube, self.dtype, data).copy()
        if self.pixel_format != PixelFormat.FEATURE:
            pixels, places = self._pixels(data)
            return pixels[:, :, places].transpose(2, 0, 1)
        return unpack_feature(config, data, self.cube, self.dtype, (self.line_stride, self.surface_stride))

    def write(self, config: Config, region: Array, cube: Array) -> None:
        """Store a cube in the bytes of the whole region. Spare channels become 0; gaps between lines are kept."""
        data = region[self.offset :]
        if self.dtype == "float32":
            np.ndarray(self.cube, self.dtype, data)[...] = cube
        elif self.pixel_format != PixelFormat.FEATURE:
            pixels, places = self._pixels(data)
            pixels[...] = 0
            for place, plane in zip(places, cube, strict=True):
                pixels[:, :, place] = plane
        else:
            store_feature(config, data, cube, (self.line_stride, self.surface_stride))

    def quantized(self, values: Array) -> Array:
        """The stored cube for real values in the source model's shape."""
        return quantize(self.to_cube(values), np.dtype(self.dtype), self._scales, self.zero_point)

    def real(self, cube: Array) -> FloatArray:
        """The real values, in the source model's shape, of a stored cube."""
        return self.to_source(dequantize(cube, self._scales, self.zero_point))

    def to_source(self, cube: Array) -> Array:
        return self._stages(cube)[-1].reshape(self.shape)

    def to_cube(self, values: Array) -> Array:
        if self.steps:
            stages = self._stages(np.broadcast_to(np.int8(0), self.cube))
            for (kind, numbers), after in zip(reversed(self.steps), reversed(stages), strict=False):
                if kind == "transpose":
                    values = values.reshape(after.shape).transpose(np.argsort(numbers))
        return values.reshape(self.cube)

    @property
    def _scales(self) -> float | FloatArray:
        return np.array(self.scale, np.float32).reshape(-1, 1, 1) if isinstance(self.scale, tuple) else self.scale

    def _stages(self, cube: Array) -> list[Array]:
        stages = [cube[None]]
        for kind, numbers in self.steps:
            stages.append(stages[-1].reshape(numbers) if kind == "reshape" else stages[-1].transpose(numbers))
        return stages

    def _pixels(self, data: Array) -> tuple[Array, list[int]]:
        """An H x W x components view, and the component that holds each channel."""
        name, components = PixelFormat(self.pixel_format).name, self.components
        if not self.has_plain_pixels:
            raise UnsupportedError(
                f"{self.name} has {self.dtype} pixels in the format {name}, which dlakit cannot lay out. "
                "Give the device buffer itself: a .bin file, or run_buffers."
            )
        order = [_CHANNEL_OF[letter] for letter, _ in components]
        strides = (self.line_stride, len(order) * self.itemsize, self.itemsize)
        pixels: Array = np.ndarray((self.height, self.width, len(order)), self.dtype, data, strides=strides)
        return pixels, [order.index(channel) for channel in range(self.channels)]

"""The descriptors of the two operations that NVIDIA's runtime does on the CPU."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from dlakit.base.errors import UnsupportedError

HEAD = struct.Struct("<hhH250x")
"""Where in the address list the operations and their buffers are, and how many operations there are."""

_KINDS: tuple[Literal["power", "softmax"], ...] = ("power", "softmax")
_OPERATION = struct.Struct("<B3x2f3f")
_SOFTMAX = struct.Struct("<B3x2fB11x")
_BUFFER = struct.Struct("<hII4H2I230x")
BUFFERS_BYTES = 2 * _BUFFER.size
"""Of one operation."""
_FORMATS = {0: ("int8", 32), 1: ("int8", 8), 3: ("float16", 32)}

# The older layout has no scales, no offset and only one format.
_OLD_OPERATION = struct.Struct("<B3f3x")
_OLD_BUFFER = struct.Struct("<hI4H2I234x")
_OLD_FORMATS = {2: ("float16", 32)}


@dataclass(frozen=True, kw_only=True)
class CpuBuffer:
    address: int
    offset: int
    size: int
    dtype: str
    atom_bytes: int
    width: int
    height: int
    channels: int
    line_stride: int
    surface_stride: int


@dataclass(frozen=True, kw_only=True)
class CpuOperation:
    """A softmax over the first `channels` values of `src`, or `(shift + scale * x) ** power` of each element."""

    kind: Literal["power", "softmax"]
    src: CpuBuffer
    dst: CpuBuffer
    in_scale: float = 1.0
    out_scale: float = 1.0
    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0


def pack_softmax(operation: CpuOperation) -> tuple[bytes, bytes]:
    """The operation's record, and that of its two buffers."""
    channel_axis = 1
    record = _SOFTMAX.pack(_KINDS.index("softmax"), operation.in_scale, operation.out_scale, channel_axis)
    return record, _pack_buffer(operation.src) + _pack_buffer(operation.dst)


def _pack_buffer(buffer: CpuBuffer) -> bytes:
    code = 3 if buffer.dtype == "float16" else int(buffer.atom_bytes == 8)
    geometry = (buffer.width, buffer.height, buffer.channels, buffer.line_stride, buffer.surface_stride)
    return _BUFFER.pack(buffer.address, buffer.offset, buffer.size, code, *geometry)


def unpack_operations(
    records: memoryview, buffers: memoryview, count: int, address: Callable[[int], int]
) -> tuple[CpuOperation, ...]:
    # NVIDIA gave both layouts the same version number. A buffer of the older has only zeros where strides now end.
    old = count > 0 and (len(records) < count * _OPERATION.size or not _BUFFER.unpack_from(buffers)[-1])
    operations = []
    for index in range(count):
        if old:
            code, power, scale, shift = _OLD_OPERATION.unpack_from(records, index * _OLD_OPERATION.size)
            in_scale = out_scale = 1.0
        else:
            code, in_scale, out_scale, power, scale, shift = _OPERATION.unpack_from(records, index * _OPERATION.size)
        if code >= len(_KINDS):
            raise UnsupportedError(f"it has a CPU operation of type {code}; NVIDIA defines only power and softmax.")
        src, dst = (_unpack_buffer(buffers, 2 * index + side, old, address) for side in (0, 1))
        numbers = {"power": power, "scale": scale, "shift": shift} if _KINDS[code] == "power" else {}
        operations.append(
            CpuOperation(kind=_KINDS[code], src=src, dst=dst, in_scale=in_scale, out_scale=out_scale, **numbers)
        )
    return tuple(operations)


def _unpack_buffer(buffers: memoryview, index: int, old: bool, address: Callable[[int], int]) -> CpuBuffer:
    values = list((_OLD_BUFFER if old else _BUFFER).unpack_from(buffers, index * _BUFFER.size))
    if old:
        values.insert(1, 0)
    place, offset, size, code, width, height, channels, line_stride, surface_stride = values
    formats = _OLD_FORMATS if old else _FORMATS
    if code not in formats:
        raise UnsupportedError(f"a CPU operation has data of format {code}; NVIDIA's runtime takes int8 and fp16.")
    dtype, atom_bytes = formats[code]
    return CpuBuffer(
        address=address(place),
        offset=offset,
        size=size,
        dtype=dtype,
        atom_bytes=atom_bytes,
        width=width,
        height=height,
        channels=channels,
        line_stride=line_stride,
        surface_stride=surface_stride,
    )

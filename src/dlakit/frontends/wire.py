"""Walks the fields of a binary protobuf message without building it."""

import mmap
import os
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from dlakit.base.files import PathLike, open_input
from dlakit.base.limits import InputLimit

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def mapped(path: PathLike, limit: InputLimit) -> memoryview:
    with open_input(path) as file:
        limit.check(os.fstat(file.fileno()).st_size, path)
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field of a protobuf message: its number, its value's bytes, and those with the key before them."""
    end = 0
    while end < len(data):
        start = end
        key, body = _varint(data, start)
        wire_type = key & 7
        if wire_type == _BYTES:
            size, body = _varint(data, body)
        elif wire_type == _VARINT:
            size = _varint(data, body)[1] - body
        elif wire_type in (_FIXED32, _FIXED64):
            size = 4 if wire_type == _FIXED32 else 8
        if key < 8 or wire_type not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
            raise DecodeError("it is not a protobuf message")
        end = body + size
        if end > len(data):
            raise DecodeError(f"a field of {size:,} bytes has only {len(data) - body:,} left")
        yield key >> 3, data[body:end], data[start:end]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("it ends inside a field")

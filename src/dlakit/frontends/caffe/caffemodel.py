"""Reads the weights of a caffemodel.

Only names and blobs are decoded. So the settings of any fork of Caffe do no harm, and each blob is copied once,
straight from the mapped file, where parsing the whole message would hold it three times.
"""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from dlakit.base.arrays import FloatArray, shape_text
from dlakit.base.caffe_schema import Message, message_class
from dlakit.base.errors import FileError, UnsupportedError
from dlakit.base.files import PathLike

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def read_weights(path: PathLike) -> dict[str, list[FloatArray]]:
    """The blobs of every layer that has some, by the layer's name."""
    try:
        with Path(path).open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    kinds = {_number("NetParameter", "layer"): "LayerParameter", _number("NetParameter", "layers"): "V1LayerParameter"}
    try:
        layers = [_layer(kinds[number], body) for number, body, _ in _fields(data) if number in kinds]
    except DecodeError as error:
        raise FileError(f"{path} is truncated or damaged: {error}. Copy or download it again.") from None
    return {name: blobs for name, blobs in layers if blobs}


def blob_array(blob: Message, values: FloatArray | None = None) -> FloatArray:
    """The data of a BlobProto, or `values` in its stead, in the blob's shape."""
    if values is None:
        values = np.array(blob.data or blob.double_data, np.float32)
    old_sizes = ("num", "channels", "height", "width")
    if any(map(blob.HasField, old_sizes)):
        shape = tuple(getattr(blob, size) for size in old_sizes)
    else:
        shape = tuple(blob.shape.dim)
    if not values.size and math.prod(shape):
        raise UnsupportedError(
            f"a blob of {shape_text(shape)} holds no float or double data. Save the weights again as plain floats."
        )
    if math.prod(shape) != values.size or min(shape, default=0) < 0:
        raise DecodeError(f"a blob of {shape_text(shape)} holds {values.size} values")
    return values.reshape(shape)


def _number(message: str, field: str) -> int:
    return int(message_class(message).DESCRIPTOR.fields_by_name[field].number)


def _layer(kind: str, data: memoryview) -> tuple[str, list[FloatArray]]:
    name, blobs = "", []
    for number, body, _ in _fields(data):
        if number == _number(kind, "name"):
            name = bytes(body).decode(errors="replace")
        elif number == _number(kind, "blobs"):
            blobs.append(_blob(body))
        elif kind == "V1LayerParameter" and number == _number(kind, "layer"):
            return _layer("V0LayerParameter", body)
    return name, blobs


def _blob(data: memoryview) -> FloatArray:
    blob, runs = message_class("BlobProto")(), []
    values, gradients = _number("BlobProto", "data"), _number("BlobProto", "diff")
    for number, body, whole in _fields(data):
        if number == values and len(body) % 4 == 0:
            runs.append(np.frombuffer(body, "<f4"))
        elif number != gradients:
            blob.MergeFromString(bytes(whole))
    return blob_array(blob, np.concatenate(runs, dtype=np.float32) if runs else None)


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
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

"""Mean images, as Caffe's .binaryproto or a NumPy array."""

import math

import numpy as np

from dlakit.base.arrays import Array
from dlakit.base.errors import FileError
from dlakit.base.files import PathLike, read_bytes
from dlakit.base.limits import RANK
from dlakit.data.stored import open_arrays, pick, split_key


def read_mean(source: PathLike) -> Array:
    path, key = split_key(source)
    arrays = open_arrays(path)
    if arrays is not None:
        mean = pick(arrays, path, key, "the mean", lambda array: array.dtype.kind == "f").load()
    else:
        mean = read_blob(path, "mean image", "Give Caffe's .binaryproto, a .npy array, or the numbers.")
    if not mean.size or not np.isfinite(mean).all():
        raise FileError(f"{source} holds no values, or NaN or infinity. Work the mean out again.")
    return mean


def read_blob(path: PathLike, what: str, way_out: str = "Give a BlobProto file.") -> Array:
    from google.protobuf.message import DecodeError

    from dlakit.base.caffe_schema import message_class

    refusal = FileError(f"{path} is not a whole {what}. {way_out}")
    try:
        blob = message_class("BlobProto").FromString(read_bytes(path))
    except DecodeError:
        raise refusal from None
    values = np.array(blob.data or blob.double_data, np.float32)
    shape = tuple(blob.shape.dim) or (blob.channels, blob.height, blob.width)
    if len(shape) > RANK.most or min(shape) < 1 or values.size != math.prod(shape):
        raise refusal
    return values.reshape(shape)

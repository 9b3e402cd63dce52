"""Mean images, as Caffe's .binaryproto or a NumPy array."""

from dlakit.base.arrays import Array
from dlakit.base.errors import FileError
from dlakit.base.files import PathLike
from dlakit.data.stored import open_arrays, pick, split_key


def read_mean(source: PathLike) -> Array:
    path, key = split_key(source)
    arrays = open_arrays(path)
    if arrays is not None:
        return pick(arrays, path, key, "the mean", lambda array: array.dtype.kind == "f").load()
    raise FileError(f"{path} is not a mean image. Give a .npy file.")

"""Arrays in .npy, .npz and IDX files, read some rows at a time. Nothing is ever unpickled."""

import gzip
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlakit.base.arrays import Array, Shape, shape_text
from dlakit.base.errors import FileError
from dlakit.base.files import PathLike, write_bytes

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_READ_FAULTS = (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile)


@dataclass(frozen=True)
class StoredArray:
    source: str
    shape: Shape
    dtype: np.dtype[Any]
    open: Callable[[], AbstractContextManager[Any]]
    offset: int
    column_major: bool = False

    def load(self) -> Array:
        with _reading(self.source), self.open() as file:
            values = self._read(file, 0, math.prod(self.shape))
        return values.reshape(self.shape, order="F" if self.column_major else "C")

    def mapped(self) -> Array:
        """A memory map, where the file is not compressed."""
        with _reading(self.source), self.open() as file:
            if isinstance(file, io.BufferedReader) and self.dtype.kind in "biuf" and 0 not in self.shape:
                return np.memmap(file, self.dtype, "r", self.offset, self.shape, "F" if self.column_major else "C")
        return self.load()

    def rows(self, indices: Iterable[int]) -> Iterator[Array]:
        """Rising indices are the quick order, since a compressed file seeks only forward."""
        if self.column_major:
            whole = self.load()
            yield from (whole[index] for index in indices)
            return
        count = math.prod(self.shape[1:])
        with _reading(self.source), self.open() as file:
            for index in indices:
                yield self._read(file, int(index) * count, count).reshape(self.shape[1:])

    def _read(self, file: Any, start: int, count: int) -> Array:
        if self.dtype.kind not in "biuf":
            raise FileError(f"{self.source} holds {self.dtype} values, not numbers. Save a plain numeric array.")
        file.seek(self.offset + start * self.dtype.itemsize)
        content = file.read(count * self.dtype.itemsize)
        if len(content) < count * self.dtype.itemsize:
            raise EOFError(f"it ends before the {shape_text(self.shape)} values that its header declares")
        return np.frombuffer(content, self.dtype)


def split_key(source: PathLike) -> tuple[Path, str | None]:
    """The file and the key of `FILE.npz:key`."""
    text = str(source)
    end = text.lower().rfind(".npz:") + len(".npz")
    if end < len(".npz") or Path(text).exists():
        return Path(text), None
    return Path(text[:end]), text[end + 1 :]


def open_arrays(path: Path) -> dict[str, StoredArray] | None:
    """The arrays of a file by key, or None if it is of another kind. A file of one array has the key ""."""
    try:
        with path.open("rb") as file:
            start = file.read(6)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    with _reading(str(path)):
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            if not keys:
                raise FileError(f"{path} is a zip archive with no NumPy array in it. Unpack it, and give the folder.")
            return {key: _npy(f"{path}:{key}", _member(path, f"{key}.npy")) for key in keys}

        def opener() -> Any:
            return gzip.open(path) if start.startswith(b"\x1f\x8b") else path.open("rb")

        with opener() as file:
            magic = file.read(4)
            if magic == b"\x93NUM":
                return {"": _npy(str(path), opener)}
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 4:
                return None
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            return {"": StoredArray(str(path), shape, np.dtype(_IDX_TYPES[magic[2]]), opener, file.tell())}


def pick(
    arrays: dict[str, StoredArray], path: Path, key: str | None, what: str, suits: Callable[[StoredArray], bool]
) -> StoredArray:
    """The array called `key` or, with no key, the only one that could be `what`."""
    if key in arrays:
        return arrays[key]
    if key is None:
        candidates = [array for array in arrays.values() if len(arrays) == 1 or suits(array)]
        if len(candidates) == 1:
            return candidates[0]
    listing = ", ".join(f"{name} ({shape_text(array.shape)}, {array.dtype})" for name, array in arrays.items())
    problem = f"does not say which array holds {what}" if key is None else f"has no array {key!r}"
    raise FileError(f"{path} {problem}. Pick one as {path}:KEY from: {listing}.")


def write_npz(path: PathLike, arrays: Mapping[str, Array]) -> None:
    # np.savez takes the names as keywords, so it cannot write a tensor that is called "file".
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    write_bytes(path, content.getvalue())


def _member(path: Path, name: str) -> Callable[[], AbstractContextManager[Any]]:
    @contextmanager
    def opener() -> Iterator[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            yield file

    return opener


def _npy(source: str, opener: Callable[[], AbstractContextManager[Any]]) -> StoredArray:
    formats = np.lib.format
    with opener() as file:
        major, _ = formats.read_magic(file)
        read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        return StoredArray(source, shape, dtype, opener, file.tell(), column_major)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except _READ_FAULTS as error:
        raise FileError(f"{source} is truncated or damaged: {error}. Copy or save it again.") from error

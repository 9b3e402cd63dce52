"""Batches for a pool. A worker may not see our files, so they are read here, and decoded and preprocessed there."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from dlakit.base.arrays import Array, FloatArray
from dlakit.base.files import open_input
from dlakit.data.columns import Column, ImageFiles, as_row
from dlakit.data.datasets import DataSet
from dlakit.data.pictures import PictureInput, read_picture

# Past this, as with large photographs for a small network, a parcel's other pictures travel as finished rows.
_MOST_RAW_BYTES = 32 << 20


@dataclass(frozen=True)
class _Raw:
    name: str
    content: bytes | Array
    """An image file, or an item of a column."""


Parcel = Mapping[str, FloatArray | list[_Raw | FloatArray]]
"""For each input: its batch, or the makings of each row."""


def parcels(data: DataSet, rows: int, *, remote: bool) -> Iterator[Parcel]:
    """`Unpacker` makes of them what `data.batches(rows)` gives."""
    if not remote:
        yield from data.batches(rows)
        return
    streams = {name: _raw_items(column, data.indices) for name, column in data.columns.items()}
    for _ in range(0, len(data), rows):
        yield {name: _packed(islice(stream, rows), data.columns[name].pictures) for name, stream in streams.items()}


class Unpacker:
    """It holds nothing of the data, so it is cheap to send."""

    def __init__(self, data: DataSet) -> None:
        self._pictures = {name: column.pictures for name, column in data.columns.items()}
        self._finish: Callable[[FloatArray], FloatArray] = data.finish

    def __call__(self, parcel: Parcel) -> dict[str, FloatArray]:
        return {name: self._batch(name, rows) if isinstance(rows, list) else rows for name, rows in parcel.items()}

    def _batch(self, name: str, rows: list[_Raw | FloatArray]) -> FloatArray:
        pictures = self._pictures[name]
        return self._finish(np.stack([_row(row, pictures) if isinstance(row, _Raw) else row for row in rows]))


def _raw_items(column: Column, indices: Array) -> Iterator[_Raw]:
    items: Iterator[bytes | Array] = (
        (_image_file(column.paths[index]) for index in indices)
        if isinstance(column, ImageFiles)
        else column.items(indices)
    )
    return (_Raw(column.name(index), item) for index, item in zip(indices, items, strict=True))


def _image_file(path: Path) -> bytes | Array:
    with open_input(path) as file:
        content = file.read(_MOST_RAW_BYTES)
    return content if len(content) < _MOST_RAW_BYTES else read_picture(path)


def _packed(items: Iterator[_Raw], pictures: PictureInput | None) -> list[_Raw | FloatArray]:
    rows: list[_Raw | FloatArray] = []
    size = 0
    for item in items:
        size += len(item.content) if isinstance(item.content, bytes) else item.content.nbytes
        rows.append(item if size <= _MOST_RAW_BYTES else _row(item, pictures))
    return rows


def _row(raw: _Raw, pictures: PictureInput | None) -> FloatArray:
    item = read_picture(io.BytesIO(raw.content), raw.name) if isinstance(raw.content, bytes) else raw.content
    return as_row(item, raw.name, pictures)

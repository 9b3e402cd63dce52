"""Class labels: from an array, from a `file label` list, or from the names of sub-folders."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np

from dlakit.base.arrays import Array, shape_text
from dlakit.base.errors import DataError, FileError
from dlakit.base.files import PathLike, read_text
from dlakit.base.limits import LIST_LINE, LIST_SIZE
from dlakit.base.notices import notice
from dlakit.data.stored import StoredArray, open_arrays, pick, split_key

UNLABELLED = -1

_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.[a-z]{3,4}$", re.IGNORECASE)
# Such a line may have any separator in the name of its file.
_AS_IN_CAFFE = re.compile(r"\.[a-z]{3,4} ++\d++$", re.IGNORECASE)
_LABEL_HEADINGS = ("label", "class", "target")
_FORM = "Write `file label` on each line, with a class number counted from 0."


def could_be_labels(array: StoredArray) -> bool:
    return array.dtype.kind in "iu" and len(array.shape) >= 1 and array.shape[1:] in ((), (1,))


def read_labels(source: PathLike, count: int, files: Sequence[str] | None) -> Array:
    """A label for each of `count` items. Of `files`, those that a list leaves out are UNLABELLED."""
    path, key = split_key(source)
    arrays = open_arrays(path)
    if arrays is not None:
        labels = array_labels(pick(arrays, path, key, "the labels", could_be_labels), count)
    elif not (entries := _read_list(path))[0][0]:
        labels = _checked(np.array([label for _, label in entries]), str(path), count)
    elif files is None:
        raise DataError(f"{path} labels files by name, and the data is an array. Give one label a line, in order.")
    else:
        return _match_files(path, entries, files)
    _notice_unclear_order(path, files or ())
    return labels


def _notice_unclear_order(path: Path, files: Sequence[str]) -> None:
    """Labels without names were most likely written by counting, and 10.png sorts before 2.png."""
    for first, second in pairwise(files):
        if _padded(first) > _padded(second):
            notice(
                f"{path} names no files, so its labels go to them in the order of their names as text, in which "
                f"{first} comes before {second}. If that is not their order, write `file label` on each line."
            )
            return


def _padded(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(32), name)


def read_file_list(path: Path) -> list[tuple[str, int]]:
    """The files of a `file label` list, in its order, each with its label."""
    entries = _read_list(path)
    if not entries[0][0]:
        raise FileError(f"{path} names no files. {_FORM}")
    return entries


def array_labels(array: StoredArray, count: int) -> Array:
    if array.shape:
        _check_count(array.shape[0], array.source, count)
    values = array.load()
    if values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim == 0 or values.size != len(values):
        raise DataError(f"{array.source} is {shape_text(array.shape)}, not a list of labels. Give one class a row.")
    return _checked(values.reshape(-1), array.source, count)


def folder_labels(files: Sequence[str], folders: Sequence[str]) -> Array | None:
    """Folders named by numbers are those classes; others count from 0 in sorted order, as in torchvision."""
    if not all("/" in file for file in files):
        return None
    numbered = all(folder.isdecimal() for folder in folders)
    classes = {folder: int(folder) if numbered else index for index, folder in enumerate(sorted(folders))}
    return np.array([classes[file.partition("/")[0]] for file in files])


def _check_count(labels: int, source: str, count: int) -> None:
    if labels != count:
        raise DataError(f"{source} has {labels} labels, and the data has {count} items. Give the matching labels.")


def _checked(values: Array, source: str, count: int) -> Array:
    _check_count(len(values), source, count)
    wrong = np.flatnonzero((values < 0) | (values >= np.float64(2**31)) | (values != np.floor(values)))
    if wrong.size:
        raise DataError(f"{source}: label {wrong[0]} is {values[wrong[0]]}. Give class numbers, counted from 0.")
    return values.astype(np.int64)


def _read_list(path: Path) -> list[tuple[str, int]]:
    entries: list[tuple[str, int]] = []
    column = None
    for number, line in enumerate(map(str.strip, read_text(path, LIST_SIZE).split("\n")), 1):
        if len(line) > LIST_LINE.most:
            raise LIST_LINE.refusal(f"{path}, line {number}, has {len(line):,} characters")
        cells = _cells(line)
        if not any(cells) or line.startswith("#"):
            continue
        entry = _entry(cells, column)
        # A title or a header names no file, though it may end in a number.
        if not entries and not any(map(_FILE_NAME.search, cells)) and (entry is None or " " in entry[0]):
            column = next((index for index, cell in enumerate(cells) if cell.lower() in _LABEL_HEADINGS), None)
        elif entry is None or (entries and bool(entry[0]) != bool(entries[0][0])):
            raise FileError(f"{path}, line {number}: {line!r} does not give one file one class. {_FORM}")
        else:
            entries.append(entry)
    if not entries:
        raise FileError(f"{path} holds no labels. {_FORM}")
    return entries


def _cells(line: str) -> list[str]:
    separator = None if _AS_IN_CAFFE.search(line) else next((mark for mark in "\t;,|" if mark in line), None)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else line.rsplit(None, 1)
    return [cell.strip().strip("\"'") for cell in cells]


def _entry(cells: list[str], column: int | None) -> tuple[str, int] | None:
    """The file, which may be absent, and the label: that in `column`, or else the one that cannot be mistaken."""
    numeric = [index for index, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    if column is None and (len(numeric) == 1 or len(cells) == len(numeric) == 2):
        column = numeric[-1]
    if column not in numeric or not (label := float(cells[column])).is_integer() or not 0 <= label < 2**31:
        return None
    others = [cell for index, cell in enumerate(cells) if cell and index != column]
    file = next(filter(_FILE_NAME.search, others), others[0] if others else "")
    return file.replace("\\", "/"), int(label)


def _match_files(path: Path, entries: Sequence[tuple[str, int]], files: Sequence[str]) -> Array:
    index = {file: position for position, file in enumerate(files)}
    for simplify in (str.lower, _base_name, _stem):
        simple = [simplify(file) for file in files]
        counts = Counter(simple)
        index = {name: position for position, name in enumerate(simple) if counts[name] == 1} | index
    labels = np.full(len(files), UNLABELLED)
    absent = []
    for file, label in entries:
        parts = PurePosixPath(file).parts
        # A list is often written from a folder further up, so its paths may be longer than ours.
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        position = next((index[name] for tail in tails for name in (tail, tail.lower()) if name in index), None)
        if position is None:
            absent.append(file)
        elif labels[position] not in (UNLABELLED, label):
            raise DataError(f"{path} gives {files[position]} two labels, {labels[position]} and {label}. Keep one.")
        else:
            labels[position] = label
    unlabelled = np.flatnonzero(labels == UNLABELLED)
    if len(unlabelled) == len(files):
        raise DataError(
            f"{path} names none of the images: it lists {entries[0][0]!r}, and the first image is {files[0]!r}. "
            "Give the list that belongs to this folder."
        )
    if absent:
        notice(f"{path} lists {len(absent)} file(s) that the data lacks, such as {absent[0]}.")
    if len(unlabelled):
        notice(f"{len(unlabelled)} image(s) have no label in {path} and are left out, such as {files[unlabelled[0]]}.")
    return labels


def _base_name(file: str) -> str:
    return PurePosixPath(file).name.lower()


def _stem(file: str) -> str:
    return PurePosixPath(file).stem.lower()

"""Reading and writing files, with errors that name them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dlakit.base.errors import FileError, OptionError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Refuses a file's contents, or an open file, given in place of its name."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"a file's path is needed, not a {type(path).__name__} object. Give it as a str or a Path.")
    return Path(path)


def read_bytes(path: PathLike) -> bytes:
    try:
        return as_path(path).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_text(path: PathLike) -> str:
    """The file as UTF-8 text, without a byte-order mark and with every line end as a newline."""
    try:
        return as_path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not UTF-8 text (byte {error.start}). Check that it is the right file, or save it as UTF-8."
        ) from error


def check_destination(path: Path | None, *sources: PathLike | None) -> None:
    """Refuses at once what would otherwise fail, or do harm, only after the work is done."""
    if path is None:
        return
    if path.is_dir():
        raise FileError(f"cannot write {path}: it is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {path.parent}. Make it first.")
    if any(source is not None and Path(source).resolve() == path.resolve() for source in sources):
        raise FileError(f"cannot write {path}: the command also needs it for something else. Give another name.")


@contextmanager
def atomic_output(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it has been written whole."""
    destination = as_path(path).resolve()
    partial = destination.parent / f".dlakit-{secrets.token_hex(6)}.partial"
    try:
        if destination.exists() and not destination.is_file():
            # Renaming over a device such as /dev/null would destroy it.
            with destination.open("wb") as file:
                yield file
            return
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            f"cannot write {path}: {error.strerror}. Check that its folder exists, is writable and has room."
        ) from error


def write_bytes(path: PathLike, data: bytes) -> None:
    with atomic_output(path) as file:
        file.write(data)

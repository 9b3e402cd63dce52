"""A trace with the data files that it names, for a worker that may not see them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dlakit.base.errors import Error
from dlakit.base.files import read_text
from dlakit.nvdla.traces.data_files import data_path

_MOST_BYTES = 1 << 30
# What could be a file's name: in quotes, among a .cfg's arguments, or among a .txn's.
_WORDS = re.compile(r'"([^"\n]+)"'), re.compile(r'[(,]([^\n",()]+)(?=[,)])'), re.compile(r"[^\s#]+")


@dataclass(frozen=True)
class Bundle:
    path: Path
    files: dict[Path, bytes]
    """By their paths from the trace's folder."""

    def unpack(self, folder: Path) -> Path:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder / self.path.name

    def as_at_home(self, message: str, folder: Path) -> str:
        """With the paths that the user knows."""
        return message.replace(f"{folder}{os.sep}", str(self.path).removesuffix(self.path.name))


def bundle_trace(path: Path) -> Bundle | None:
    """None for a trace that must be played where it lies, since it cannot be read or is very large."""
    try:
        if not path.is_file():
            return None
        text = read_text(path)
        words = {word.strip() for pattern in _WORDS for word in pattern.findall(text)} | {path.name, "expected.bin"}
        files = {file for word in words for file in _file_called(path, word)}
        if sum(file.stat().st_size for file in files) > _MOST_BYTES:
            return None
        return Bundle(path, {file.relative_to(path.parent): file.read_bytes() for file in files})
    except (Error, OSError):
        return None


def _file_called(trace: Path, word: str) -> list[Path]:
    """Most words are numbers and registers. One that is refused as a name will be refused on the worker too."""
    with suppress(Error, OSError):
        if (file := data_path(trace, word)).is_file():
            return [file]
    return []

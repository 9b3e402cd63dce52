"""A trace with the data files that it names, for a worker that may not see them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dlakit.base.errors import Error
from dlakit.base.files import read_text

_MOST_BYTES = 1 << 30
# What could be a file's name: in quotes, among a .cfg's arguments, or among a .txn's.
_WORDS = re.compile(r'"([^"\n]+)"'), re.compile(r'[(,]([^\n",()]+)(?=[,)])'), re.compile(r"[^\s#]+")


@dataclass(frozen=True)
class Bundle:
    path: Path
    files: dict[str, bytes]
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
    """None for a trace that must be played where it lies: it cannot be read, or names a file outside its folder."""
    try:
        if not path.is_file():
            return None
        text = read_text(path)
        words = {word.strip() for pattern in _WORDS for word in pattern.findall(text)} | {path.name, "expected.bin"}
        beside = {".", "..", "", *(entry.name for entry in path.parent.iterdir())}
        # Most words are numbers and registers, which the listing rules out.
        names = [word for word in words if word.partition("/")[0] in beside and (path.parent / word).is_file()]
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            return None
        if sum((path.parent / name).stat().st_size for name in names) > _MOST_BYTES:
            return None
        return Bundle(path, {name: (path.parent / name).read_bytes() for name in names})
    except (Error, OSError, ValueError):
        return None

"""What commands print. Names from users' files are printed as they are, never read as markup."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from dlakit.base.errors import FileError
from dlakit.base.files import PathLike


def print_json(value: object) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    print(json.dumps(_finite(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> None:
    """Plain columns that are never wrapped or cut, so that they can be searched. `right` lists those to right-align."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(line))
        print("  ".join(cells).rstrip())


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


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""Writes an export's folder, and brings an earlier one up to date without harming the user's own files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlakit.backend.export.memory_map import Area, MemoryMap
from dlakit.base.errors import FileError, check_format_version
from dlakit.base.files import partial_folder, read_text, synced_file
from dlakit.base.interrupts import uninterrupted

MANIFEST = "manifest.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Export:
    files: Mapping[str, bytes | Iterable[bytes]]
    """A large one may come in pieces, which can be read once."""
    memory: MemoryMap
    registers: Area | None = None


def write_folder(folder: Path, export: Export, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing appears until every file is complete. Returns the manifest, which starts with `facts`."""
    areas = [*export.memory.areas, *filter(None, [export.memory.sram])]
    manifest = {
        "dlakit_export": _FORMAT_VERSION,
        **facts,
        "register_base": export.registers and export.registers.address,
        "memory": [{"name": area.name, "address": area.address, "size": area.size} for area in areas],
        "files": sorted(export.files),
    }
    contents = {**export.files, MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}
    try:
        earlier = _earlier_files(folder)
        for name in contents:
            if (folder / name).is_dir() or ((folder / name).exists() and name not in earlier):
                raise FileError(
                    f"cannot write {folder / name}: it exists, and is not from an earlier export. "
                    "Move it, or export to another folder."
                )
        _write(folder, contents, earlier - set(contents))
    except OSError as error:
        raise FileError(
            f"cannot write {folder}: {error.strerror}. Check that it is a folder, is writable and has room."
        ) from error
    return manifest


def _write(folder: Path, contents: Mapping[str, bytes | Iterable[bytes]], outdated: set[str]) -> None:
    home = next(path for path in (folder, *folder.parents) if path.exists())
    with partial_folder(home) as partial:
        for name, data in contents.items():
            with synced_file(partial / name) as file:
                file.writelines([data] if isinstance(data, bytes) else data)
        with uninterrupted():
            if home != folder:
                folder.parent.mkdir(parents=True, exist_ok=True)
                partial.rename(folder)
                return
            for name in contents:
                (partial / name).replace(folder / name)
            for name in outdated:
                (folder / name).unlink()


def _earlier_files(folder: Path) -> set[str]:
    """Those of the folder's own files that its manifest lists."""
    try:
        manifest = json.loads(read_text(folder / MANIFEST))
        check_format_version(folder / MANIFEST, manifest["dlakit_export"], _FORMAT_VERSION, "export to another folder")
        listed = {MANIFEST, *manifest["files"]}
    except (FileError, ValueError, KeyError, TypeError):
        return set()
    return listed & {path.name for path in folder.iterdir() if path.is_file()}

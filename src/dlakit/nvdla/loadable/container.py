"""The FlatBuffers container: its tables, in field order, and a reader and a writer that work from them."""

import dataclasses
import struct
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from dlakit.base.errors import FileError, UnsupportedError
from dlakit.base.limits import LOADABLE_LIST
from dlakit.nvdla.loadable.descriptors import I16, I32, U8, U16, U32

IDENTIFIER = b"NVDA"
DATA_TYPES = (None, "float32", "float16", "int16", "int8")
FEATURE_X8 = 37
"""The pixel format of a tensor whose atoms have eight bytes."""
_LARGEST_FILE = 2**31 - 1
_BLOB_ALIGNMENT = 64
_LIST_ALIGNMENT = 8

U64 = Annotated[int, "Q"]


class Version(NamedTuple):
    major: int = 0
    minor: int = 0
    patch: int = 0


class Interface(IntEnum):
    NONE = 0
    ACCELERATOR = 1
    CPU = 2
    HOST = 0x444C4B31
    """dlakit's own, which NVIDIA's runtime refuses."""


class Flags(IntFlag):
    ALLOCATE = 1
    FILL = 2
    INPUT = 4
    OUTPUT = 8


@dataclass(frozen=True, kw_only=True)
class TaskEntry:
    id: U16
    interface: U32
    instance: I16 = -1
    addresses: tuple[U16, ...]
    events_before: tuple[U16, ...] = ()
    events_after: tuple[U16, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MemoryEntry:
    id: U16
    in_sram: U8 = 0
    flags: U16
    size: U64
    alignment: U32 = 4096
    blobs: tuple[str, ...] = ()
    blob_offsets: tuple[U64, ...] = ()
    binding: U16 = 0
    tensor: U16 = 0


@dataclass(frozen=True, kw_only=True)
class AddressEntry:
    id: U16
    memory: U16
    offset: U64 = 0
    size: U64


@dataclass(frozen=True, kw_only=True)
class EventEntry:
    id: U16
    kind: U8
    target: U16
    value: U32
    signals: U8


@dataclass(frozen=True, kw_only=True)
class Blob:
    name: str
    size: U64
    interface: U32 = Interface.NONE
    purpose: U32 = 0
    version: Version = Version()  # noqa: RUF009
    data: memoryview


@dataclass(frozen=True, kw_only=True)
class TensorEntry:
    name: str
    id: U16
    memory: U16
    size: U64
    offset: U64 = 0
    order: U8
    data_type: U8
    category: U8
    pixel_format: U8
    pixel_mapping: U8 = 0
    batch: I32 = 1
    channels: I32
    height: I32
    width: I32
    element_stride: U32
    line_stride: U32
    surface_stride: U32


@dataclass(frozen=True, kw_only=True)
class RelocationEntry:
    address: U16


@dataclass(frozen=True, kw_only=True)
class SubmitEntry:
    id: U16
    tasks: tuple[U16, ...]


@dataclass(frozen=True, kw_only=True)
class Container:
    version: Version = Version(0, 7, 0)  # noqa: RUF009
    tasks: tuple[TaskEntry, ...]
    memories: tuple[MemoryEntry, ...]
    addresses: tuple[AddressEntry, ...]
    events: tuple[EventEntry, ...] = ()
    blobs: tuple[Blob, ...]
    tensors: tuple[TensorEntry, ...]
    relocations: tuple[RelocationEntry, ...] = ()
    submits: tuple[SubmitEntry, ...]


@dataclass(frozen=True)
class _Head:
    version: Version


class DamagedError(Exception):
    """The file contradicts itself. Whoever knows its name turns this into a FileError."""


def damaged(name: str, cause: object) -> FileError:
    return FileError(f"{name} is a truncated or damaged loadable: {cause}. Copy it again, or compile it again.")


def is_loadable(data: bytes | memoryview) -> bool:
    """Files from before 2019 have no identifier, and are known by their version."""
    if data[4:8] == IDENTIFIER:
        return True
    try:
        version: Version = _Reader(memoryview(data)).follow(_Head, 0).version
    except DamagedError:
        return False
    return version[:2] == Container.version[:2]


@cache
def _fields(table: Any) -> list[tuple[str, str | None, Any]]:
    """Each field's name, its struct code if it is a number, and its type."""
    return [(field.name, _code(field.type), field.type) for field in dataclasses.fields(table)]


def _code(kind: Any) -> str | None:
    return "<" + get_args(kind)[1] if get_origin(kind) is Annotated else None


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        # Offsets that share their target could make a small file take for ever to read.
        self.budget = len(data)

    def span(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self.data):
            raise DamagedError(f"it refers to byte {start + size:,}, and has only {len(self.data):,}")
        return self.data[start : start + size]

    def number(self, code: str, at: int) -> int:
        value: int = struct.unpack(code, self.span(at, struct.calcsize(code)))[0]
        return value

    def table(self, kind: Any, at: int) -> Any:
        index_at = at - self.number("<i", at)
        count = min(max(self.number("<H", index_at) - 4, 0) // 2, len(_fields(kind)))
        offsets = struct.unpack(f"<{count}H", self.span(index_at + 4, 2 * count))
        values: dict[str, Any] = {}
        for slot, (name, code, field_kind) in enumerate(_fields(kind)):
            offset = offsets[slot] if slot < count else 0
            if code:
                values[name] = self.number(code, at + offset) if offset else 0
            elif field_kind is Version:
                values[name] = Version(*self.span(at + offset, 3)) if offset else Version()
            elif offset:
                values[name] = self.follow(field_kind, at + offset)
            else:
                values[name] = memoryview(b"") if field_kind is memoryview else field_kind()
        return kind(**values)

    def follow(self, kind: Any, at: int) -> Any:
        at += self.number("<I", at)
        if dataclasses.is_dataclass(kind):
            return self.table(kind, at)
        count = self.number("<I", at)
        contents = self.span(at + 4, count)
        if kind is memoryview:
            return contents
        self.budget -= count
        if self.budget < 0:
            raise DamagedError("its lists overlap")
        if kind is str:
            return str(contents, "utf-8", "replace")
        item = get_args(kind)[0]
        if code := _code(item):
            return struct.unpack(f"<{count}{code[1:]}", self.span(at + 4, count * struct.calcsize(code)))
        LOADABLE_LIST.check(count, "a list in it")
        return tuple(self.follow(item, at + 4 + 4 * index) for index in range(count))


def read_container(data: memoryview) -> Container:
    """Blobs are views of `data`, not copies."""
    container: Container = _Reader(data).follow(Container, 0)
    return container


def lacks_padding(data: memoryview) -> bool:
    """What `write_container` makes ends on a multiple of 64, in a few bytes that nothing refers to."""
    return 0 < -len(data) % _BLOB_ALIGNMENT < _LIST_ALIGNMENT


def write_container(container: Container) -> memoryview:
    import flatbuffers

    entries = sum(len(getattr(container, name)) for name, _, _ in _fields(Container))
    lists = sum(2 * len(task.addresses) for task in container.tasks) + sum(4 * len(t.name) for t in container.tensors)
    room = sum(blob.size for blob in container.blobs) + 512 * entries + lists
    if room > _LARGEST_FILE:
        raise UnsupportedError(f"the loadable would take {room:,} bytes, and the format ends at 2 GiB.")
    # With room enough from the start, the weights are copied once.
    builder = flatbuffers.Builder(room)
    builder.Finish(_write(builder, Container, container), IDENTIFIER)
    return memoryview(builder.Bytes)[builder.Head() :].toreadonly()


def _write(builder: Any, kind: Any, value: Any) -> int:
    if kind is str:
        return int(builder.CreateString(value))
    if kind is memoryview:
        return _write_vector(builder, value, len(value), _BLOB_ALIGNMENT)
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        if code := _code(item):
            return _write_vector(builder, struct.pack(f"<{len(value)}{code[1:]}", *value), len(value), _LIST_ALIGNMENT)
        items = [_write(builder, item, each) for each in value]
        builder.StartVector(4, len(items), 4)
        for offset in reversed(items):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())
    fields = _fields(kind)
    # Empty lists are written too: NVIDIA's runtime crashes on an absent one.
    children = {
        name: _write(builder, field_kind, getattr(value, name))
        for name, code, field_kind in fields
        if not code and field_kind is not Version
    }
    builder.StartObject(len(fields))
    for slot, (name, code, _) in enumerate(fields):
        if name in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[name], 0)
        else:
            field = getattr(value, name)
            data = struct.pack(code, field) if code else bytes(field)
            builder.Prep(len(data) if code else 1, len(data))
            _place(builder, data)
            builder.Slot(slot)
    return int(builder.EndObject())


def _write_vector(builder: Any, data: bytes | memoryview, count: int, alignment: int) -> int:
    builder.StartVector(len(data) // count if count else 1, count, alignment)
    _place(builder, data)
    return int(builder.EndVector())


def _place(builder: Any, data: bytes | memoryview) -> None:
    end = builder.Head()
    builder.head = end - len(data)
    memoryview(builder.Bytes)[builder.head : end] = data

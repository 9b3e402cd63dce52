"""The text files that hold a trace's memory contents."""

import re
from pathlib import Path

from dlakit.base.errors import FileError
from dlakit.base.files import read_text

Segment = tuple[int, bytes]  # an offset and the bytes there

_RECORD = re.compile(r"\{\s*offset\s*:\s*(\w+)\s*,\s*size\s*:\s*(\w+)\s*,\s*payload\s*:([^{}]*)\}\s*,?", re.IGNORECASE)
_LARGEST_RECORD = 1 << 30


def parse_number(text: str) -> int:
    """A hexadecimal (0x) or decimal number that is not negative. Raises ValueError."""
    if not re.fullmatch(r"0[xX][0-9a-fA-F]+|[0-9]+", text):
        raise ValueError(f"{text!r} is not a number")
    return int(text, 16 if text[:2].lower() == "0x" else 10)


def read_records(path: Path) -> list[Segment]:
    """The `.dat` of a `.cfg`: lines of `{offset:0x4, size:2, payload:0x00 0x10},`. Adjoining records are joined."""
    segments: list[tuple[int, bytearray]] = []
    end = -1
    for number, line in enumerate(read_text(path).split("\n"), 1):
        text = line.strip()
        if text in ("", "{", "}") or text.startswith(("#", "//")):
            continue
        try:
            match = _RECORD.fullmatch(text)
            if not match:
                raise ValueError("a record looks like {offset:0x0, size:2, payload:0x12 0x34}")
            offset, size, payload = parse_number(match[1]), parse_number(match[2]), _payload(match[3])
            if not len(payload) <= size <= _LARGEST_RECORD:
                raise ValueError(f"the size is {size}, and the payload has {len(payload)} bytes")
        except ValueError as error:
            raise FileError(f"{path}, line {number}: {error}.") from None
        if offset != end:
            segments.append((offset, bytearray()))
        segments[-1][1].extend(payload.ljust(size, b"\0"))
        end = offset + size
    return [(offset, bytes(data)) for offset, data in segments]


def read_dump(path: Path) -> bytes:
    """The `.dat` of an `input.txn`: lines of bytes that start with 0x, among lines of description."""
    data = bytearray()
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.lstrip()[:2].lower() == "0x":
            try:
                data += _payload(line)
            except ValueError as error:
                raise FileError(f"{path}, line {number}: {error}.") from None
    return bytes(data)


def _payload(text: str) -> bytes:
    words = text.lower().split()
    try:
        return bytes([_BYTES[word] for word in words])
    except KeyError as error:
        raise ValueError(f"{error.args[0]!r} is not a byte such as 0x1f") from None


_BYTES = {form.format(value): value for value in range(256) for form in ("0x{:02x}", "0x{:x}")}

"""Tells a DPU's files by their content."""

import re

from dlakit.base.errors import Error, FileError
from dlakit.dpu.network import Network

_ELF = b"\x7fELF"
# Protobuf's tag for a graph's first operator, its length, and the tag for that operator's name.
_FIRST_OPERATOR = re.compile(rb"\x2a[\x80-\xff]{0,4}[\x00-\x7f]\x0a")
_GRAPH_NAME = re.compile(rb"\x0a([\x80-\xff]?)([\x00-\x7f])")


def is_dpu_file(data: bytes) -> bool:
    """True of any ELF file and any xmodel, so that their readers can say what is wrong with them."""
    start = 0
    if name := _GRAPH_NAME.match(data):
        start = name.end() + (name[1][0] - 128 + 128 * name[2][0] if name[1] else name[2][0])
    return data.startswith(_ELF) or bool(_FIRST_OPERATOR.match(data, start))


def read_network(data: bytes, name: str) -> Network:
    try:
        if data.startswith(_ELF):
            from dlakit.dpu.elf import read_elf

            return read_elf(data)
        if not is_dpu_file(data):
            raise FileError("it is neither a DPU .elf nor an .xmodel. Check that it is the right file, and whole.")
        from dlakit.dpu.xmodel import read_xmodel

        return read_xmodel(data)
    except Error as error:
        raise type(error)(f"{name}: {error}") from error

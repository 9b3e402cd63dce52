"""Reads the .elf files of DNNDK and of Vitis AI up to 1.2, and programs or libraries that they were linked into."""

import io
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.common.utils import struct_parse
from elftools.elf.elffile import ELFFile

from dlakit.backend.bitfields import to_signed
from dlakit.base.errors import FileError, UnsupportedError
from dlakit.base.limits import DPU_PARTS
from dlakit.dpu.architecture import Architecture, isa0_with
from dlakit.dpu.network import Network, Placed, Subgraph, Value
from dlakit.native.dpu_operations import BANK_DEPTH

_PREFIX = ".deephi."
_SECTIONS = ("metadata", "configurable", "strtab", "tensor", "node", "parameter", "code")
_WEIGHTS, _WORKSPACE = 0, 1  # regions

# Positions of words in the sections of those names.
_METADATA = {"mode": 2, "nodes": 3, "tensor_bytes": 4, "workspace": 5, "abi": 9, "split_io": 11}
_CONFIGURABLE = {
    "rows": 18,
    "channels": 19,
    "image_groups": 17,
    "channel_augmentation": 33,
    "leaky_relu": 39,
    "relu6": 40,
    "average_pool": 46,
    "elementwise_rows": 51,
    "depthwise_relu6": 57,
    "depthwise_rows": 58,
}
_MEANS, _DEPTHS = slice(6, 9), slice(26, 29)
_FIRST_ABI, _LAST_ABI = 0x20000, 0x20001
_DEBUG_MODE = 1
_INPUT, _OUTPUT = 2, 4
_PARAMETER_WORDS = 10
_LONGEST_NAME = 4096


def read_elf(data: bytes) -> Network:
    kernels = _kernels(data)
    if not kernels:
        raise FileError(
            "it is an ELF file, but no DPU program: it has no .deephi sections. "
            "Give the dpu_<name>.elf that dnnc or vai_c wrote."
        )
    architectures, subgraphs = set(), []
    for name, sections in kernels.items():
        try:
            metadata = _metadata(sections)
            if missing := [section for section in _SECTIONS if section not in sections]:
                raise KeyError(missing[0])
            architectures.add(_architecture(_words(sections["configurable"])))
            subgraphs.append(_subgraph(name, sections, metadata, f"{name}/" if len(kernels) > 1 else ""))
        except KeyError as error:
            raise FileError(f"its kernel {name} lacks the {error.args[0]} section. Compile the model again.") from None
        except (IndexError, ValueError):
            raise FileError(f"the tables of its kernel {name} are damaged. Compile the model again.") from None
    if len(architectures) > 1:
        names = " and ".join(sorted(architecture.name for architecture in architectures))
        raise UnsupportedError(f"its kernels are for different DPUs: {names}. Load each one's own .elf file.")
    inputs = tuple(placed.value for subgraph in subgraphs for placed in subgraph.inputs)
    outputs = tuple(placed.value for subgraph in subgraphs for placed in subgraph.outputs)
    means = tuple(to_signed(mean, 32) for mean in _words(next(iter(kernels.values()))["metadata"])[_MEANS])
    return Network("elf", architectures.pop(), inputs, outputs, tuple(subgraphs), means if any(means) else ())


def _kernels(data: bytes) -> dict[str, dict[str, bytes]]:
    kernels: dict[str, dict[str, bytes]] = {}
    unread = len(data)
    try:
        for name, start, size in _section_table(data):
            if name.startswith(_PREFIX):
                kind, _, kernel = name.removeprefix(_PREFIX).partition(".")
                unread -= size
                if start + size > len(data) or unread < 0:
                    raise ELFError(f"{name} ends at byte {start + size}, or overlaps another")
                kernels.setdefault(kernel, {})[kind] = data[start : start + size]
    except (ELFError, OverflowError, ValueError, IndexError, AssertionError) as error:
        raise FileError(
            f"the ELF file is truncated or damaged: its {len(data)} bytes do not hold the sections that it lists. "
            "Copy it again."
        ) from error
    return kernels


def _section_table(data: bytes) -> Iterator[tuple[str, int, int]]:
    """Each section's name, start and size. To make section objects, pyelftools would follow links that may loop."""
    file = ELFFile(io.BytesIO(data))
    count, first, step = file.num_sections(), file["e_shoff"], file["e_shentsize"]
    DPU_PARTS.check(count, "it")
    headers = [struct_parse(file.structs.Elf_Shdr, file.stream, first + index * step) for index in range(count)]
    for header in headers:
        at = headers[file.get_shstrndx()]["sh_offset"] + header["sh_name"]
        name = data[at : at + _LONGEST_NAME].partition(b"\0")[0]
        yield name.decode(errors="replace"), header["sh_offset"], header["sh_size"]


def _words(section: bytes) -> list[int]:
    return list(np.frombuffer(section, "<u4").tolist())


def _metadata(sections: Mapping[str, bytes]) -> dict[str, int]:
    words = _words(sections["metadata"]) + [0] * max(_METADATA.values())
    metadata = {name: words[position] for name, position in _METADATA.items()}
    if not _FIRST_ABI <= metadata["abi"] <= _LAST_ABI:
        raise UnsupportedError(
            f"it has version {metadata['abi'] >> 16}.{metadata['abi'] & 0xFFFF} of DNNDK's format, and dlakit reads "
            "2.0 and 2.1, which describe their DPU. Compile the model with DNNDK 3.1 or Vitis AI."
        )
    if metadata["abi"] == _LAST_ABI and metadata["split_io"]:
        raise UnsupportedError("it was compiled with split_io, which dlakit does not read. Compile it without that.")
    return metadata


def _architecture(words: list[int]) -> Architecture:
    if set(words[_DEPTHS]) != {BANK_DEPTH}:
        raise UnsupportedError(f"its DPU has banks of {words[_DEPTHS]} words, and dlakit simulates {BANK_DEPTH}.")
    features = {name: words[position] for name, position in _CONFIGURABLE.items()}
    return isa0_with(pool_rows=max(features["depthwise_rows"], 1), max_reduce=1, **features)


def _subgraph(name: str, sections: Mapping[str, bytes], metadata: Mapping[str, int], prefix: str) -> Subgraph:
    def text(start: int) -> str:
        end = sections["strtab"].index(0, start, start + _LONGEST_NAME)
        return sections["strtab"][start:end].decode(errors="replace")

    boundary: dict[int, list[Placed]] = {_INPUT: [], _OUTPUT: []}
    for record in np.frombuffer(sections["tensor"], "<u4").reshape(-1, metadata["tensor_bytes"] // 4).tolist():
        role, height, width, channels, offset, _, _, fix_point, pixel, label = record[:10]
        # The compiler names a tensor after its layer, and numbers that layer's tensors.
        tensor = prefix + text(label).removesuffix(":0")
        value = Value(tensor, (1, height, width, channels), np.dtype(np.int8), to_signed(fix_point, 8))
        pixel = pixel or channels
        for wanted, found in boundary.items():
            if role & wanted:
                found.append(Placed(value, _WORKSPACE, offset, (height * width * pixel, width * pixel, pixel, 1)))
    if not all(boundary.values()):
        raise ValueError("no input or no output")
    nodes = [(text(label), start, size) for label, start, size in _node_code(sections["node"], metadata["nodes"])]
    code = sections["code"]
    if sum(size for _, _, size in nodes) > len(code):
        raise ValueError("its nodes have more code than there is")
    if metadata["mode"] & _DEBUG_MODE:
        pieces = tuple(code[start : start + size] for _, start, size in nodes)
        layers = {(piece, 0): label for piece, (label, _, _) in enumerate(nodes)}
    else:
        pieces, layers = (code,), {(0, start): label for label, start, _ in nodes}
    sizes = {_WEIGHTS: len(sections["parameter"]), _WORKSPACE: metadata["workspace"]}
    constants = {_WEIGHTS: sections["parameter"]}
    return Subgraph(name, pieces, sizes, constants, tuple(boundary[_INPUT]), tuple(boundary[_OUTPUT]), layers)


def _node_code(section: bytes, count: int) -> Iterator[tuple[int, int, int]]:
    """The name, start and size of each node's code."""
    DPU_PARTS.check(count, "its table of nodes")
    words = iter(_words(section))

    def counted(size: int) -> list[int]:
        (entries,) = islice(words, 1)
        return list(islice(words, entries * size))

    for _ in range(count):
        _, label, _, _ = islice(words, 4)
        _registers, _inputs, _outputs, code = counted(1), counted(1), counted(1), counted(4)
        _parameters, _before, _after = counted(_PARAMETER_WORDS), counted(1), counted(1)
        if code and code[1]:
            yield label, code[0], code[1]

"""What the DPU kernels can be asked to do: records of int32, as in c/dpu.h.

A bank is a ring of BANK_DEPTH words. Bank addresses and `jump_` fields count words; a pixel is `channel_group` words.
Row r of an image lies in the bank `r // stride` places after its first, within that bank's group.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from dlakit.base.arrays import Array

BANK_DEPTH = 2048
REGIONS = 8
MOST_OPERANDS = 4
LAPS = 4  # how often the rows of one input may come round a group of banks


class Kind(IntEnum):
    LOAD = 0
    LOAD_CONSTANT = 1
    SAVE = 2
    SAVE_CONSTANT = 3
    SAVE_LARGEST_INDEX = 4
    SAVE_LARGEST = 5
    CONVOLVE = 6
    DEPTHWISE = 7
    WIDE_DEPTHWISE = 8  # 16-bit weights, each shared by the channels of one word
    LARGEST = 9
    TOTAL = 10
    PRELU = 11  # TOTAL, with a slope for each channel from the depthwise bank
    ADD = 12
    MULTIPLY = 13


@dataclass(frozen=True)
class Geometry:
    """Bank ids run: the image groups, `width` banks of weights, the depthwise weights if there are any, the biases."""

    width: int
    """The bytes in a word, which is also the number of channels that one convolution makes."""
    group: int
    """The image banks in a group, which is also the most rows that one operation makes."""
    groups: int
    has_depthwise: bool

    @property
    def weight_bank(self) -> int:
        return self.groups * self.group

    @property
    def depthwise_bank(self) -> int:
        return self.weight_bank + self.width

    @property
    def bias_bank(self) -> int:
        return self.depthwise_bank + self.has_depthwise


_RECORD_WORDS = 45


def _record(names: str) -> np.dtype[Any]:
    entries = [(name, (int(count),) if count else ()) for name, _, count in (n.partition("*") for n in names.split())]
    formats = [np.dtype((np.int32, shape)) for _, shape in entries]
    return np.dtype({"names": [name for name, _ in entries], "formats": formats, "itemsize": 4 * _RECORD_WORDS})


# A load fills up its last word with zeros. It also puts zeros for the `lead` bytes from `address`, and, from pixel
# `tail_start` on, for the bytes that lie `tail_end` or more after the start of that pixel.
TRANSFER = _record(
    "kind region address memory_step bank_id bank_addr bank_step length channel lead tail_start tail_end value"
)

# v = sum * scale + offset + (bias << shift_bias) becomes v / 2**shift, or v * slope / 2**negative_shift if it is
# negative. That is rounded half up and clipped to `low` and `high`.
_RESULT = (
    "kind rows length channel_group bank_id_out bank_addr_out jump_write jump_write_endl stride_out stride_offset_out "
    "scale offset biased bank_addr_bias shift_bias shift slope negative_shift low high "
)

# Of the rows and columns that the windows cover, top:bottom and left:right are the image. The rest is padding, and so
# are a pixel's last `channel_offset` channels. `bank_addr_in` has an address for each lap.
WINDOW = _record(
    f"{_RESULT} bank_id_in bank_addr_in*{LAPS} jump_read jump_read_endl stride_offset_in kernel_h kernel_w kernel_d "
    "stride_h stride_w top bottom left right channel_offset bank_addr_weights jump_read_weights"
)

# Each operand enters as x * 4 >> shift_read.
OPERAND_FIELDS = ("bank_id_in", "bank_addr_in", "jump_read", "jump_read_endl", "jump_bank", "shift_read")
ELEMENTWISE = _record(f"{_RESULT} operands " + " ".join(f"{name}*{MOST_OPERANDS}" for name in OPERAND_FIELDS))


def blank_operations(count: int) -> Array:
    """Room for operations of any kind. Fill it through `view_as`."""
    return np.zeros((count, _RECORD_WORDS), np.int32)


def view_as(operations: Array, record: np.dtype[Any]) -> Array:
    return operations.view(record)[:, 0]


def memory_ends(transfers: Array) -> Array:
    """One past the last byte of its region that each transfer touches; 0 if it touches none."""
    kind, step, length, channel, tail_start, tail_end = (
        transfers[name].astype(np.int64)
        for name in ("kind", "memory_step", "length", "channel", "tail_start", "tail_end")
    )
    end = (length - 1) * step + np.where(kind >= Kind.SAVE_LARGEST_INDEX, 1, channel)
    before_tail = np.where(tail_start > 0, (tail_start - 1) * step + channel, 0)
    masked = np.minimum(end, np.maximum(before_tail, tail_start * step + tail_end))
    end = np.where((kind == Kind.LOAD) & (tail_start < length), masked, end)
    return np.where(kind == Kind.LOAD_CONSTANT, 0, transfers["address"] + end)

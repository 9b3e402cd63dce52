"""Whether a convolution fits the DLA's buffer, with the arithmetic written out."""

from dataclasses import dataclass

from dlakit.backend.findings import counted
from dlakit.base.arrays import Shape, ceil_div, round_up
from dlakit.graph.ops import Window
from dlakit.jetson import rules

_BANKS = 16
_BANK_ENTRIES = 256
_ENTRY_BYTES = 128
_BANK_BYTES = _BANK_ENTRIES * _ENTRY_BYTES
_ATOM_BYTES = 32
_GROUP_BYTES = 32
"""A kernel group is 32 kernels in int8 and 16 in fp16."""


@dataclass(frozen=True)
class BufferUse:
    """NVIDIA's compiler widens a grouped kernel to every input channel, so groups do not appear here."""

    shape: Shape
    kernels: int
    window: Window
    itemsize: int

    def check(self) -> str:
        """Raises the rule that it breaks, or else says how it fits."""
        _, channels, height, width = self.shape
        rows, columns = self.window.kernel
        entries = ceil_div(ceil_div(channels * self.itemsize, _ATOM_BYTES) * width, _ENTRY_BYTES // _ATOM_BYTES)
        kernel_bytes = channels * rows * columns * self.itemsize
        one = ceil_div(round_up(kernel_bytes, _ENTRY_BYTES), _BANK_BYTES)
        under = ceil_div(entries * self.window.extent(0), _BANK_ENTRIES)
        rules.BUFFER.require(
            one + under <= _BANKS,
            f"a kernel of {channels} x {rows} x {columns} x {self.itemsize} B takes {counted(one, 'bank')} and its "
            f"{self.window.extent(0)} rows of {entries:,} entries {under}, which makes {one + under}",
        )
        count = min(self.kernels, _GROUP_BYTES // self.itemsize)
        group = ceil_div(count * kernel_bytes, _BANK_BYTES)
        whole = ceil_div(entries * height, _BANK_ENTRIES)
        found = (
            f"a kernel group ({count} x {channels} x {rows} x {columns} x {self.itemsize} B = "
            f"{count * kernel_bytes:,} B) takes {counted(group, 'bank')} and the whole input {whole:,}"
        )
        small = group <= (rules.KERNEL_GROUP.most or 0)
        rules.KERNEL_GROUP.require(small or group + whole <= _BANKS, f"{found}, which makes {group + whole}")
        return f"{found}, {'of 16' if group + whole <= _BANKS else 'so the input passes through in parts'}"

    def fits(self) -> bool:
        try:
            self.check()
        except rules.BrokenRule:
            return False
        return True

"""Code that has been checked and made ready to run any number of times."""

from collections.abc import Collection, Mapping

import numpy as np

from dlakit.base.arrays import Array
from dlakit.base.errors import HardwareError
from dlakit.dpu.architecture import Architecture
from dlakit.dpu.code import Code
from dlakit.dpu.columns import Columns
from dlakit.dpu.dependencies import execution_order
from dlakit.dpu.engines import LOWERINGS
from dlakit.native.dpu import Stream
from dlakit.native.dpu_operations import TRANSFER, WINDOW, Kind, blank_operations, memory_ends, view_as


class Routine:
    """What the DPU does between one start and its interrupt."""

    def __init__(self, code: Code, architecture: Architecture) -> None:
        self.code, self._architecture = code, architecture
        operations, acts = blank_operations(len(code)), np.zeros(len(code), bool)
        for name, lower in LOWERINGS.items():
            if name in code.formats and len(code.indices(name)):
                columns = Columns(code, name, architecture)
                operations[columns.indices], acts[columns.indices] = lower(columns), True
        order = execution_order(code)
        self._indices = order[acts[order]]
        self._operations = operations[self._indices]
        self._kinds = self._operations[:, 0].copy()
        self.stream = Stream(architecture.geometry, self._operations)
        loads = np.flatnonzero(self._kinds <= Kind.LOAD_CONSTANT)
        banks, firsts = np.unique(self._transfers["bank_id"][loads], return_index=True)
        self.loaded_banks: dict[int, int] = dict(zip(banks.tolist(), loads[firsts].tolist(), strict=True))
        """Each with the first step that loads it."""

    def check_parameters(self, already_loaded: Collection[int]) -> None:
        """Code for a DPU of another size puts its weights and biases in banks where this one does not look."""
        geometry, kinds = self._architecture.geometry, self._kinds
        readers = (
            ("weights", geometry.weight_bank, kinds == Kind.CONVOLVE),
            ("weights", geometry.depthwise_bank, np.isin(kinds, (Kind.DEPTHWISE, Kind.WIDE_DEPTHWISE, Kind.PRELU))),
            (
                "biases",
                geometry.bias_bank,
                (kinds >= Kind.CONVOLVE) & (view_as(self._operations, WINDOW)["biased"] > 0),
            ),
        )
        for what, bank, reads in readers:
            if bank not in already_loaded and reads[: self.loaded_banks.get(bank)].any():
                raise HardwareError(
                    f"{self._place(reads)} reads its {what} from bank {bank}, which nothing has loaded. "
                    f"The code is damaged, or was compiled for another architecture than {self._architecture.name}."
                )

    def check_memory(self, sizes: Mapping[int, int], advice: str) -> None:
        """`sizes` are the bytes that each region has."""
        for region, extent in self.stream.extents.items():
            if extent > (size := sizes.get(region, 0)):
                fault = f"which has {size:#x} bytes" if region in sizes else "which has no address"
                self._refuse_access(self._ends(region) > size, f"{fault}. {advice}")

    def check_unwritten(self, region: int, kept: range, what: str, advice: str) -> None:
        if region in self.stream.written and kept.start < self.stream.extents[region] and kept.stop > 0:
            overlaps = (self._ends(region) > max(kept.start, 0)) & (self._transfers["address"] < kept.stop)
            if (faulty := overlaps & (self._kinds >= Kind.SAVE)).any():
                self._refuse_access(faulty, f"over {what}. {advice}")

    @property
    def _transfers(self) -> Array:
        return view_as(self._operations, TRANSFER)

    def _ends(self, region: int) -> Array:
        """How far into the region each step reaches."""
        within = (self._kinds < Kind.CONVOLVE) & (self._transfers["region"] == region)
        return np.where(within, memory_ends(self._transfers), 0)

    def _refuse_access(self, faulty: Array, fault: str) -> None:
        step = int(faulty.argmax())
        kind, region, address = (int(self._transfers[name][step]) for name in ("kind", "region", "address"))
        raise HardwareError(
            f"{self._place(faulty)} {'writes' if kind >= Kind.SAVE else 'reads'} bytes {address:#x} to "
            f"{int(self._ends(region)[step]):#x} of REG_{region}, {fault}"
        )

    def _place(self, faulty: Array) -> str:
        return self.code.place(int(self._indices[faulty.argmax()]))

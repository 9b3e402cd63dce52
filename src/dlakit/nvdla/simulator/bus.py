"""A simulated chip as the bus that the driver takes."""

from collections.abc import Callable

from dlakit.base.errors import HardwareError
from dlakit.nvdla.simulator.chip import Chip


class ChipBus:
    """The simulated chip has no clock: what has not happened when the driver waits never will."""

    def __init__(self, chip: Chip) -> None:
        self.read: Callable[[int], int] = chip.read_register
        self.write: Callable[[int, int], None] = chip.write_register
        self._chip = chip

    def wait(self, offset: int, mask: int) -> None:
        if self.read(offset) & mask != mask:
            raise HardwareError(f"it would never finish. {self._chip.pending()}".rstrip())

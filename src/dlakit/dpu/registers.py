"""The DPUCZDX8G's registers. The IP has one map if it was built in Vivado, and another if in Vitis."""

from collections.abc import Mapping
from dataclasses import dataclass

from dlakit.native.dpu_operations import REGIONS

ADDRESS_BITS = 40
CODE_ALIGNMENT = 4096
BUS_SETTING = 0x07070F0F
FINGERPRINT = 0x1F0
"""Low word first, as are all pairs."""


@dataclass(frozen=True)
class RegisterMap:
    """The offsets of core 0. Each further core's lie CORE_STRIDE after the one before."""

    size: int
    cores: int
    start: int
    bus: int
    code: int
    code_shift: int
    """The code's address is written shifted right by this much; if that is 0, as a pair."""
    first_base: int
    counters: Mapping[str, tuple[int, int]]
    """For each engine, the instructions that it has begun and that it has finished."""
    cycles: int
    clear: int

    @property
    def bases(self) -> range:
        """The pairs that hold the addresses of REG_0 to REG_7."""
        return range(self.first_base, self.first_base + 8 * REGIONS, 8)


CORE_STRIDE = 0x100

VIVADO = RegisterMap(
    size=0x800,
    cores=4,
    start=0x220,
    bus=0x200,
    code=0x20C,
    code_shift=12,
    first_base=0x224,
    counters={"misc": (0x274, 0x264), "conv": (0x278, 0x268), "save": (0x27C, 0x26C), "load": (0x280, 0x270)},
    cycles=0x290,
    clear=0x60C,
)
# In Vivado's map these, and `clear`, have a bit for each core. A core is held in reset while its bit is 0.
RESET, INTERRUPT_STATUS, INTERRUPT_MASK, INTERRUPT_RAW = 0x004, 0x600, 0x604, 0x608
CORE_COUNT = 0x1E0
SOFTMAX_START = 0x720

VITIS = RegisterMap(
    size=0x200,
    cores=1,
    start=0x00,
    bus=0x48,
    code=0x50,
    code_shift=0,
    first_base=0x60,
    counters={"load": (0x180, 0x184), "conv": (0x188, 0x18C), "save": (0x190, 0x194), "misc": (0x198, 0x19C)},
    cycles=0x1A0,
    clear=0x40,
)
# In Vitis's map, `start` also reports: DONE until it has been read, and IDLE. Writing 1 flips KERNEL_STATUS.
DONE, IDLE = 2, 4
GLOBAL_ENABLE, KERNEL_ENABLE, KERNEL_STATUS = 0x04, 0x08, 0x0C

REGISTER_MAPS = {"vivado": VIVADO, "vitis": VITIS}

"""Bit fields of a machine word, declared once and shared by encoder, decoder and docs."""

from dataclasses import dataclass

from dlakit.base.errors import HardwareError


@dataclass(frozen=True, slots=True)
class BitField:
    """Bits `high` to `low` of a word.

    The lowest `unwired` of them do not exist in the hardware, which is how it stores an aligned address or size:
    the value keeps its natural unit and must be a multiple of `2 ** unwired`.
    """

    name: str
    high: int
    low: int
    signed: bool = False
    unwired: int = 0

    @property
    def width(self) -> int:
        return self.high - self.low + 1

    @property
    def mask(self) -> int:
        """The bits of the word that hold the field."""
        return (2 << self.high) - (1 << self.low + self.unwired)

    def encode(self, value: int, owner: str) -> int:
        """`value` in its place in the word. `owner` names the word in the error."""
        span = 2 << self.high - self.low
        least = -(span >> 1) if self.signed else 0
        step = 1 << self.unwired
        if not least <= value < least + span or value % step:
            kind = f"multiples of {step} from " if self.unwired else ""
            raise HardwareError(
                f"{owner}.{self.name} cannot hold {value}: it takes {kind}{least} to {least + span - step}."
            )
        return (value & span - 1) << self.low

    def decode(self, word: int) -> int:
        value = (word & self.mask) >> self.low
        return to_signed(value, self.width) if self.signed else value


def to_signed(value: int, bits: int) -> int:
    """The lowest `bits` bits of `value`, read as two's complement."""
    half = 1 << bits - 1
    return ((value & 2 * half - 1) ^ half) - half

"""Limits on what dlakit reads. One object gives the check, the message and the row in docs/limits.md."""

from dataclasses import dataclass

from dlakit.base.errors import Error, FileError

MIB, GIB = 1 << 20, 1 << 30


@dataclass(frozen=True)
class InputLimit:
    applies_to: str
    """It completes "the limit for", as in "a text file"."""
    most: int
    unit: str
    way_out: str = "Check that it is the right file, and that it is not damaged."

    def refusal(self, found: str, kind: type[Error] = FileError) -> Error:
        return kind(f"{found}, and the limit for {self.applies_to} is {self.most:,} {self.unit}. {self.way_out}")

    def check(self, value: int, holder: object, kind: type[Error] = FileError) -> None:
        """`holder` starts the message: the file, or the part of it, that has `value` of the unit."""
        if value > self.most:
            raise self.refusal(f"{holder} has {_count(value)} {self.unit}", kind)


def _count(value: int) -> str:
    # Python refuses to print a number of thousands of digits.
    return f"{value:,}" if value < 10**30 else "over 10^30"


# Any file

FILE_SIZE = InputLimit("a binary file that is read whole", 2 * GIB - 1, "bytes")
TEXT_SIZE = InputLimit("a text file", 256 * MIB, "bytes")

# Models and data

# Programs, traces and hardware specifications

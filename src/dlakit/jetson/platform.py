"""What a prediction is for: a chip, a release of TensorRT, a precision and a batch."""

import re
from dataclasses import dataclass

from dlakit.base.errors import OptionError, check_choice

Release = tuple[int, int]

CHIPS = ("xavier", "orin")
PRECISIONS = ("fp16", "int8")
NEWEST: Release = (99, 0)
_DEFAULTS = {"xavier": "7.1", "orin": "8.6"}
# The releases that can use each chip's DLA, as (first, last).
_RELEASES: dict[str, tuple[tuple[Release, Release], ...]] = {
    "xavier": (((5, 0), (8, 5)),),
    "orin": (((8, 4), (10, 7)), ((11, 4), NEWEST)),
}


@dataclass(frozen=True)
class Platform:
    chip: str
    release: Release
    precision: str = "fp16"
    batch: int = 1

    @property
    def itemsize(self) -> int:
        return 1 if self.precision == "int8" else 2

    @property
    def tensorrt(self) -> str:
        return release_text(self.release)


def choose_platform(chip: str, tensorrt: str | None = None, precision: str | None = None, batch: int = 1) -> Platform:
    check_choice("Jetson", chip, CHIPS)
    check_choice("precision", precision or "fp16", PRECISIONS)
    given = _DEFAULTS[chip] if tensorrt is None else str(tensorrt)
    match = re.fullmatch(r"v?(\d{1,2})\.(\d{1,2})(\.\d+)*", given.strip(), re.IGNORECASE)
    if not match:
        raise OptionError(f"the TensorRT version is {given!r}. Give at least two numbers, as in 8.5 or 8.5.2.")
    release = int(match[1]), int(match[2])
    if not any(first <= release <= last for first, last in _RELEASES[chip]):
        known = ", or ".join(span_text(first, last) for first, last in _RELEASES[chip])
        raise OptionError(f"TensorRT {given} cannot use the DLA of {chip}. Choose a version from {known}.")
    return Platform(chip, release, precision or "fp16", batch)


def release_text(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def span_text(first: Release, last: Release) -> str:
    return f"{release_text(first)} on" if last == NEWEST else f"{release_text(first)} to {release_text(last)}"

"""How an int8 tensor stands for real values."""

from dataclasses import dataclass

from dlakit.base.arrays import Array
from dlakit.quantize.tables import Range

# A tensor that calibration only saw as zero can have any scale.
_EMPTY_SCALE = 1 / 127
_SMALLEST_SCALE = 1e-20


@dataclass(frozen=True, eq=False)
class Encoding:
    """A stored q stands for (q - zero_point) * scale."""

    scale: float = 1.0
    zero_point: int = 0
    gains: Array | None = None
    """A further factor for each channel, if the tensor is equalised."""

    @classmethod
    def covering(cls, values: Range, *, symmetric: bool) -> "Encoding":
        """The finest grid that holds the range, and zero exactly, since padding must be zero."""
        low, high = min(values.low, 0.0), max(values.high, 0.0)
        if values.symmetric_scale < _SMALLEST_SCALE:
            return cls(_EMPTY_SCALE)
        if symmetric or low == -high:
            return cls(values.symmetric_scale)
        scale = (high - low) / 255
        return cls(scale, -128 - round(low / scale))

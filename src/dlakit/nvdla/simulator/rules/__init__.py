"""What the hardware requires of a layer's registers."""

from dlakit.nvdla.simulator.rules.checking import RULES, check

__all__ = ["RULES", "check"]

"""Runs loadables on the simulator."""

from dlakit.nvdla.runtime.program import NvdlaProgram, load

__all__ = ["NvdlaProgram", "load"]

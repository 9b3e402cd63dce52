"""NVIDIA's Deep Learning Accelerator."""

from dlakit.nvdla.simulator._public import Simulator

__all__ = ["Simulator"]

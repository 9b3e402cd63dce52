"""The Xilinx DPU (DPUCZDX8G)."""

from dlakit.dpu.simulator import Simulator

__all__ = ["Simulator"]

"""The Xilinx DPU (DPUCZDX8G)."""

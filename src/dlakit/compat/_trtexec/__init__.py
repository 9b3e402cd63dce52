"""`dlakit trtexec`: the flags and the report of NVIDIA's trtexec, on the simulator."""

from dlakit.compat._trtexec.main import trtexec

__all__ = ["trtexec"]

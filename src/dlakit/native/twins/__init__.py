"""The arithmetic in plain NumPy: the definition that the C kernels are held to."""

from dlakit.native.twins.dispatch import run_twin

__all__ = ["run_twin"]

"""Rewrites an ONNX model so that more of it stays on the DLA."""

from dlakit.jetson.fix.model import Fixed, fix_model

__all__ = ["Fixed", "fix_model"]

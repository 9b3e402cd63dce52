"""ONNX files, to the graph and back."""

from dlakit.frontends.onnx.parsing import whole_model
from dlakit.frontends.onnx.reader import read_onnx, read_onnx_bytes
from dlakit.frontends.onnx.writer import write_onnx

__all__ = ["read_onnx", "read_onnx_bytes", "whole_model", "write_onnx"]

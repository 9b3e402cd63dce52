"""`dlakit caffe`: Caffe's command, and the tools that come with it."""

from dlakit.compat._caffe_tool.verbs import caffe

__all__ = ["caffe"]

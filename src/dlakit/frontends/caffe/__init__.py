"""Caffe's prototxt and caffemodel files."""

from dlakit.frontends.caffe.network import read_caffe

__all__ = ["read_caffe"]

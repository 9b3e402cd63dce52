"""Caffe and ONNX files, read into the graph."""

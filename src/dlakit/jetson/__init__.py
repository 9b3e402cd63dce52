"""Predicts which layers TensorRT puts on a Jetson's DLA, and rewrites a model so that more of them go there."""

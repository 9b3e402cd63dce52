"""Runs a graph in float32, forward and backward, on any device."""

from dlakit.executor.forward import evaluate
from dlakit.executor.functions import FUNCTIONS, apply_pointwise
from dlakit.executor.run import Executor
from dlakit.executor.sliding import patches

__all__ = ["FUNCTIONS", "Executor", "apply_pointwise", "evaluate", "patches"]

"""Layers made ready to run."""

from collections.abc import Iterable

from dlakit.native.layers import Layer
from dlakit.native.twins import run_twin


class Call:
    """Layers that run in order. It keeps their arrays alive, and reads all but the weights and LUTs afresh each time."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers

    def __call__(self, threads: int = 1) -> None:
        for layer in self._layers:
            run_twin(layer)


def prepare(layer: Layer) -> Call:
    return Call([layer])


def chain(calls: Iterable[Call]) -> Call:
    """One call that does the work of many, with no return to Python in between."""
    return Call([layer for call in calls for layer in call._layers])


def kernel_path() -> str:
    return "numpy"

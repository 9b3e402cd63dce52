"""Parameters have names and shapes in the graph. Their values live in a store, which planning does without."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from dlakit.base.arrays import Array, FloatArray, Shape

Store = Mapping[str, FloatArray]


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape

    def value(self, store: Store) -> FloatArray:
        return store[self.name]


@dataclass(frozen=True)
class Derived(Parameter):
    """A parameter that a rewrite works out from others. Nothing is computed until a store is given."""

    sources: tuple[Parameter, ...]
    function: Callable[..., Array] = field(compare=False)

    def value(self, store: Store) -> FloatArray:
        result = self.function(*(source.value(store) for source in self.sources))
        return np.asarray(result, np.float32).reshape(self.shape)


def literal(name: str, value: Array) -> Parameter:
    """A parameter that belongs to a rewrite, and not to the model."""
    return Derived(name, value.shape, (), lambda: value)

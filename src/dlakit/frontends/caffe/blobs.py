"""The blobs that a net's layers need, and the weights that fill them."""

from collections.abc import Mapping, Sequence

import numpy as np

from dlakit.base.arrays import FloatArray, Shape, shape_text
from dlakit.base.caffe_schema import Message, enum_name
from dlakit.base.errors import ModelError
from dlakit.base.files import PathLike
from dlakit.graph.core import Layer
from dlakit.graph.ops import ShapeError
from dlakit.graph.parameters import Derived, Parameter, Store
from dlakit.graph.sizes import check_shape

_SAME_NET = "Give the weights that were trained with this prototxt"


class Blobs:
    """A blob's parameter is named `layer/index`, after the first layer that has it."""

    def __init__(self) -> None:
        self.by_layer: dict[Layer, dict[int, Parameter]] = {}
        self._shared: dict[str, Parameter] = {}
        self._owners: dict[str, int] = {}

    def declare(self, layer: Message, index: int, shape: Shape) -> Parameter:
        if self._owners.setdefault(layer.name, id(layer)) != id(layer):
            raise ModelError(f"two layers with weights are named {layer.name!r}. Weights go by name, so rename one.")
        check_shape(shape, f"its blob {index}")
        parameter = Parameter(f"{layer.name}/{index}", shape)
        if index < len(layer.param) and (label := layer.param[index].name):
            parameter = self._shared.setdefault(label, parameter)
            lenient = enum_name(layer.param[index], "share_mode") == "PERMISSIVE"
            if parameter.shape != shape and not (lenient and np.prod(shape) == np.prod(parameter.shape)):
                raise ShapeError(
                    f"it shares {label!r}, which is {shape_text(parameter.shape)}, and needs {shape_text(shape)}"
                )
        self.by_layer.setdefault(Layer(layer.name, layer.type), {})[index] = parameter
        if parameter.shape == shape:
            return parameter
        return Derived(f"{layer.name}/{index}", shape, (parameter,), np.asarray)

    def bind(self, weights: Mapping[str, Sequence[FloatArray]], source: PathLike) -> Store:
        store: dict[str, FloatArray] = {}
        for layer, parameters in self.by_layer.items():
            blobs = weights.get(layer.name, ())
            for parameter, blob in zip(parameters.values(), blobs, strict=False):
                # A shared blob was checked in the layer that owns it.
                if parameter.name not in store and significant(blob.shape) != significant(parameter.shape):
                    raise ModelError(
                        f"{layer} needs a blob of {shape_text(parameter.shape)}, and {source} has "
                        f"{shape_text(blob.shape)}. {_SAME_NET}, or correct the layer or the size of the input."
                    )
                if parameter.name not in store:
                    store[parameter.name] = blob.reshape(parameter.shape)
            if blobs and len(blobs) != len(parameters):
                raise ModelError(
                    f"{layer} needs {len(parameters)} blob(s), and {source} has {len(blobs)}. "
                    f"{_SAME_NET}, or check the layer's bias_term."
                )
        missing = [layer for layer, own in self.by_layer.items() if any(p.name not in store for p in own.values())]
        if missing:
            unused = [name for name in weights if name not in self._owners]
            spare = f" It has unused weights for {_some(unused)}." if unused else ""
            raise ModelError(
                f"{source} has no weights for {_some(missing)}.{spare} {_SAME_NET}: they are matched by layer name."
            )
        return store


def significant(shape: Shape) -> Shape:
    """Axes of size 1 change no layout, and old files fill every shape up to four axes with them."""
    return tuple(size for size in shape if size != 1)


def _some(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:6])) + (f" and {len(items) - 6} more" if len(items) > 6 else "")

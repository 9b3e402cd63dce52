"""Brings a net in V0 or V1 syntax, or with inputs declared at its top, to the modern form."""

import itertools
from collections.abc import Iterable

from dlakit.base.caffe_schema import Message, enum_name, message_class
from dlakit.base.errors import ModelError

# An old type is its modern name in capitals, with underscores between the words, but for these.
_IRREGULAR_TYPES = {
    "ABSVAL": "AbsVal", "ARGMAX": "ArgMax", "BNLL": "BNLL", "HDF5_DATA": "HDF5Data", "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col", "LRN": "LRN", "MVN": "MVN", "RELU": "ReLU", "SOFTMAX_LOSS": "SoftmaxWithLoss", "TANH": "TanH",
    "CONV": "Convolution", "IMAGES": "ImageData", "INNERPRODUCT": "InnerProduct", "POOL": "Pooling",
}  # fmt: skip

# V0 keeps every setting in the layer itself. Each moves to the settings of the layer's type, some under a new name.
_V0_HOMES = {
    "Concat": "concat", "Convolution": "convolution", "Data": "data", "Dropout": "dropout", "HDF5Data": "hdf5_data",
    "Im2col": "convolution", "ImageData": "image_data", "InfogainLoss": "infogain_loss",
    "InnerProduct": "inner_product", "LRN": "lrn", "Pooling": "pooling", "WindowData": "window_data",
}  # fmt: skip
_V0_RENAMED = {
    "batchsize": "batch_size", "biasterm": "bias_term", "cropsize": "crop_size", "kernelsize": "kernel_size",
    "meanfile": "mean_file", "shuffle_images": "shuffle",
}  # fmt: skip
_TRANSFORMS = ("scale", "mean_file", "crop_size", "mirror")


def modern_layers(net: Message) -> list[Message]:
    """One modern layer for each that the net lists, in order. V0's padding layers become splits that do nothing."""
    if net.layer and net.layers:
        raise ModelError("it mixes `layer` with the old `layers`. Write every layer in one syntax.")
    layers = list(net.layer) or [_from_old(old) for old in net.layers]
    for index, old in enumerate(net.layers):
        if old.layer.type == "padding":
            _absorb_padding(layers[index], old.layer.pad, map(layers.__getitem__, range(index + 1, len(layers))))
    for layer in layers:
        for settings in (layer.data_param, layer.image_data_param, layer.window_data_param):
            for field in filter(settings.HasField, _TRANSFORMS):
                setattr(layer.transform_param, field, getattr(settings, field))
                settings.ClearField(field)
    return layers


def input_layer(net: Message) -> Message:
    """The inputs that the net declares at its top, as an Input layer."""
    layer = message_class("LayerParameter")(name="input", type="Input", top=net.input)
    if net.input_dim and (net.input_shape or len(net.input_dim) != 4 * len(net.input)):
        raise ModelError(
            f"it has {len(net.input_dim)} input_dim lines for {len(net.input)} input(s). "
            "Give each input either four of them or one input_shape."
        )
    layer.input_param.shape.extend(net.input_shape)
    for start in range(0, len(net.input_dim), 4):
        layer.input_param.shape.add(dim=net.input_dim[start : start + 4])
    return layer


def _from_old(old: Message) -> Message:
    layer = message_class("LayerParameter")(type=_modern_type(old.layer.type or enum_name(old, "type")))
    for field, value in old.ListFields():
        if field.name not in ("type", "param") and hasattr(layer, field.name):
            _assign(layer, field.name, value)
    for field, value in old.layer.ListFields():
        name = _V0_RENAMED.get(field.name, field.name.removeprefix("det_"))
        settings = getattr(layer, f"{_V0_HOMES.get(layer.type, 'transform')}_param")
        if name in ("name", "blobs", "hdf5_output_param"):
            _assign(layer, name, value)
        elif hasattr(settings, name):
            _assign(settings, name, value)
    rates, decays = (old.blobs_lr or old.layer.blobs_lr), (old.weight_decay or old.layer.weight_decay)
    for name, mode, rate, decay in itertools.zip_longest(old.param, old.blob_share_mode, rates, decays):
        layer.param.add(name=name, share_mode=mode, lr_mult=rate, decay_mult=decay)
    return layer


def _modern_type(old: str) -> str:
    return _IRREGULAR_TYPES.get(old.upper(), old.title().replace("_", ""))


def _assign(message: Message, field: str, value: object) -> None:
    target = getattr(message, field)
    if hasattr(target, "extend"):
        target.extend([value] if isinstance(value, int) else value)
    elif hasattr(target, "CopyFrom"):
        target.CopyFrom(value)
    else:
        setattr(message, field, value)


def _absorb_padding(padding: Message, amount: int, later: Iterable[Message]) -> None:
    padding.type = "Split"
    for layer in later:
        if set(layer.bottom) & set(padding.top):
            if layer.type not in ("Convolution", "Pooling"):
                raise ModelError(
                    f"the padding layer {padding.name} feeds {layer.name} ({layer.type}). "
                    "Only convolution and pooling can take one."
                )
            settings = layer.convolution_param if layer.type == "Convolution" else layer.pooling_param
            settings.ClearField("pad")
            _assign(settings, "pad", amount)
        if set(layer.top) & set(padding.top):
            return

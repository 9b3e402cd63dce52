"""Bit-exact ResNet-50 on nv_small, against onnxruntime's own int8."""

from pathlib import Path

import onnx
from harness import Comparison, full_size_model, median_seconds, onnxruntime_runner, random_images
from onnxruntime import quantization

import dlakit
from dlakit.base.arrays import FloatArray

_IMAGE = (1, 3, 224, 224)
_CALIBRATION_IMAGES = 4


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, name: str, batch: FloatArray) -> None:
        self._feeds = ({name: image[None]} for image in batch)

    def get_next(self) -> dict[str, FloatArray] | None:
        return next(self._feeds, None)


def _quantized_by_onnxruntime(model: Path, batch: FloatArray, out: Path) -> Path:
    # Unsigned activations with signed weights are its fastest form on x86.
    quantization.quantize_static(
        model,
        out,
        _Reader(onnx.load(model).graph.input[0].name, batch),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    return out


def measure(scratch: Path) -> Comparison:
    model = full_size_model("resnet50", scratch)
    batch = random_images((_CALIBRATION_IMAGES, *_IMAGE[1:]))
    program = dlakit.compile(dlakit.load_model(model), target="nv_small", calibration=batch)
    peer = onnxruntime_runner(_quantized_by_onnxruntime(model, batch, scratch / "resnet50_int8.onnx"))
    ours, theirs = median_seconds((lambda image: program.run(image, threads=1), _IMAGE), (peer, _IMAGE))
    return Comparison("ResNet-50 on nv_small", ours, "onnxruntime int8", theirs, limit=5)

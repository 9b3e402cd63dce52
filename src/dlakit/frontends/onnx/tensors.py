"""The values of ONNX tensors, in the file or beside it."""

from pathlib import Path

import onnx
from onnx import numpy_helper

from dlakit.base.arrays import Array
from dlakit.base.errors import FileError, ModelError


def tensor_array(tensor: onnx.TensorProto, model: Path | None) -> Array:
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model)
            tensor = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}. Export the model again.") from None


def _external_bytes(tensor: onnx.TensorProto, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model is None:
        raise ValueError("it refers to another file")
    path = (model.parent / location).resolve()
    # Download caches link both the model and its data into one other folder.
    if not any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise FileError(
            f"{model} keeps {tensor.name!r} in {location}, outside its own folder. "
            "Save the model again with its data beside it."
        )
    try:
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise FileError(
                f"{path} is truncated: {tensor.name!r} ends at byte {offset + length:,}, and the file has {size:,}. "
                "Copy or download it again."
            )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise FileError(
            f"{model} keeps its weights in {location}, which cannot be read: {error.strerror}. "
            "Put that file beside the model."
        ) from error

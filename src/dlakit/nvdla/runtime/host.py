"""The parts of a network that the accelerator cannot run, through the float executor."""

import math
from collections.abc import Mapping

import numpy as np

from dlakit.base.arrays import Array
from dlakit.base.errors import DataError, Error
from dlakit.nvdla.hardware.configs import Config
from dlakit.nvdla.loadable.container import DamagedError
from dlakit.nvdla.loadable.reader import OnnxTask


class HostStage:
    def __init__(self, task: OnnxTask, config: Config, device: str, file: str) -> None:
        from dlakit.devices import open_device
        from dlakit.executor import Executor
        from dlakit.frontends.onnx import read_onnx_bytes

        self.operands, self._config, self._file = task.operands, config, file
        try:
            graph, store = read_onnx_bytes(bytes(task.model))
        except Error as error:
            raise DamagedError(f"a host task cannot be read ({error})") from error
        for names, tensors in ((graph.inputs, self.operands.inputs), (graph.outputs, self.operands.outputs)):
            if [math.prod(graph.shapes[name]) for name in names] != [math.prod(tensor.shape) for tensor in tensors]:
                raise DamagedError(f"a host task has the tensors {list(names)}, which do not match their memory")
        self.graph, self._executor = graph, Executor(graph, store, open_device(device))

    def run(self, regions: Mapping[int, Array]) -> None:
        config, graph = self._config, self.graph
        inputs = {
            name: tensor.real(tensor.read(config, regions[tensor.region])).reshape(graph.shapes[name])
            for name, tensor in zip(graph.inputs, self.operands.inputs, strict=True)
        }
        results = self._executor.run(inputs)
        for name, tensor in zip(graph.outputs, self.operands.outputs, strict=True):
            if tensor.dtype != "float32" and np.isnan(results[name]).any():
                source = graph.producers[name].layer if name in graph.producers else name
                raise DataError(
                    f"{source} gives NaN on the host, and the accelerator cannot take that. Its input may have been "
                    f"rounded to zero; dlakit compare shows the layers of {self._file} before it."
                )
            tensor.write(config, regions[tensor.region], tensor.quantized(results[name]))

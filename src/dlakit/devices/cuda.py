"""CUDA, through CuPy."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from dlakit.base.arrays import Array, Shape
from dlakit.devices.device import Accelerator, Buffer, DeviceError, DeviceInfo, Launch


def list_devices() -> list[DeviceInfo]:
    runtime = cupy.cuda.runtime
    try:
        found = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"CUDA has no device ({error}). Check NVIDIA's driver with nvidia-smi.") from None
    return [
        DeviceInfo(
            "cuda",
            index,
            properties["name"].decode(),
            f"compute capability {properties['major']}.{properties['minor']}",
            True,
            properties["totalGlobalMem"],
            properties["totalGlobalMem"],
            properties["sharedMemPerBlock"],
            properties["maxThreadsPerBlock"],
            properties["multiProcessorCount"],
            properties["pciBusID"],
        )
        for index, properties in enumerate(found)
    ]


class CudaDevice(Accelerator):
    """A buffer's handle is a CuPy array of bytes."""

    def finish(self) -> None:
        self._selected().synchronize()

    def borrow(self, pointer: int, size: int) -> Buffer:
        """A buffer over device memory that the caller owns."""
        memory = cupy.cuda.UnownedMemory(pointer, size, None, self.info.index)
        with self._selected():
            return Buffer(cupy.ndarray((size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0)), size)

    def multiply(self, *matrices: tuple[Buffer, int, Shape, Shape]) -> None:
        """The first becomes the product of the others, by cuBLAS. Each is a buffer, offset, shape and strides."""
        with self._selected():
            out, left, right = (
                cupy.ndarray(shape, np.float32, buffer.handle.data + 4 * offset, tuple(4 * step for step in strides))
                for buffer, offset, shape, strides in matrices
            )
            cupy.matmul(left, right, out=out)

    def _selected(self) -> Any:
        return cupy.cuda.Device(self.info.index)

    def _allocate(self, size: int) -> Any:
        try:
            with self._selected():
                return cupy.empty(size, np.uint8)
        except MemoryError as error:
            raise self._out_of_memory(size) from error

    def _write(self, handle: Any, offset: int, array: Array) -> None:
        with self._selected():
            handle[offset : offset + array.nbytes].set(array.reshape(-1).view(np.uint8))

    def _read(self, handle: Any, offset: int, array: Array) -> None:
        with self._selected():
            handle[offset : offset + array.nbytes].get(out=array.view(np.uint8))

    def _compile(self, name: str, source: str, group: int) -> tuple[Launch, int]:
        kernel = cupy.RawKernel(source, name)
        try:
            with self._selected():
                largest_group = kernel.max_threads_per_block
        except (cupy.cuda.compiler.CompileException, RuntimeError, OSError) as error:
            raise self._build_failure(name, error) from None

        def launch(groups: int, arguments: Sequence[Any]) -> None:
            # CuPy passes a struct by value when it is an array of one record.
            values = tuple(np.array([value]) if isinstance(value, np.void) else value for value in arguments)
            with self._selected():
                kernel((groups,), (group,), values)

        return launch, largest_group

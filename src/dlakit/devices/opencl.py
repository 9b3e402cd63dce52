"""OpenCL 1.2, through pyopencl."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import pyopencl
import pyopencl.tools

from dlakit.base.arrays import Array
from dlakit.devices.device import Accelerator, DeviceError, DeviceInfo, Launch

cl: Any = pyopencl


def list_devices() -> list[DeviceInfo]:
    return [_describe(index, device) for index, device in enumerate(_devices())]


def _devices() -> list[Any]:
    """GPUs come first, so that the default is never a CPU driver such as PoCL where there is something faster."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    if not platforms:
        raise DeviceError("there is no OpenCL platform. Install your GPU's driver, or PoCL to run on the CPU.")
    devices, faults = [], []
    for platform in platforms:
        try:
            devices += [device for device in platform.get_devices() if device.available and device.compiler_available]
        except cl.Error as error:
            faults.append(f" {platform.name} fails: {error}.")
    if not devices:
        raise DeviceError(f"no OpenCL platform has a device.{''.join(faults)} Check the driver, and your access to it.")
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def _describe(index: int, device: Any) -> DeviceInfo:
    return DeviceInfo(
        "opencl",
        index,
        device.name.strip(),
        f"{device.platform.name.strip()} {device.driver_version.strip()}",
        bool(device.type & cl.device_type.GPU),
        device.global_mem_size,
        device.max_mem_alloc_size,
        device.local_mem_size,
        min(device.max_work_group_size, device.max_work_item_sizes[0]),
        device.max_compute_units,
        device.pci_bus_id_nv if "cl_nv_device_attribute_query" in device.extensions else None,
    )


class OpenClDevice(Accelerator):
    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._device = _devices()[info.index]
        try:
            self._context = cl.Context([self._device])
            self._queue = cl.CommandQueue(self._context)
        except cl.Error as error:
            raise self._failure(error) from error
        self._pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(self._queue))

    def finish(self) -> None:
        self._queue.finish()

    def _allocate(self, size: int) -> Any:
        try:
            # The pool rounds sizes up, which could pass the device's limit.
            return (
                self._pool.allocate(size)
                if size < self.info.largest_buffer // 2
                else cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            )
        except cl.Error as error:
            raise self._out_of_memory(size) from error

    def _write(self, handle: Any, offset: int, array: Array) -> None:
        self._copy(handle, array, dst_offset=offset)

    def _read(self, handle: Any, offset: int, array: Array) -> None:
        self._copy(array, handle, src_offset=offset)

    def _copy(self, destination: Any, source: Any, **offset: int) -> None:
        try:
            cl.enqueue_copy(self._queue, destination, source, **offset)
        except cl.Error as error:
            raise self._failure(error) from error

    def _compile(self, name: str, source: str, group: int) -> tuple[Launch, int]:
        try:
            with warnings.catch_warnings():
                # Some drivers write a log even when all is well.
                warnings.simplefilter("ignore", cl.CompilerWarning)
                kernel = cl.Kernel(cl.Program(self._context, source).build(["-cl-std=CL1.2"]), name)
        except cl.Error as error:
            raise self._build_failure(name, error) from None
        # A kernel holds its arguments, so threads must take turns.
        lock = threading.Lock()

        def launch(groups: int, arguments: Sequence[Any]) -> None:
            try:
                with lock:
                    kernel.set_args(*arguments)
                    cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * group,), (group,))
            except cl.Error as error:
                raise self._failure(error) from error

        return launch, kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(f"{self.info} fails: {error}. Test it with `dlakit devices`, or use another device.")

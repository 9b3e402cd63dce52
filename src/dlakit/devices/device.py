"""What a device is, and what OpenCL and CUDA both offer: buffers and kernels."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from dlakit.base.arrays import Array, Shape, ceil_div
from dlakit.base.errors import Error
from dlakit.devices.kernel import Kernel, Variant


class DeviceError(Error):
    """A device is absent or too small, or its driver fails."""


@dataclass(frozen=True)
class DeviceInfo:
    """Sizes are in bytes. The CPU has none."""

    kind: Literal["cpu", "cuda", "opencl"]
    index: int
    name: str
    driver: str = ""
    is_gpu: bool = False
    memory: int = 0
    largest_buffer: int = 0
    local_memory: int = 0
    largest_group: int = 0
    compute_units: int = 0
    pci_bus: int | None = None

    @property
    def label(self) -> str:
        """The name that `open_device` takes."""
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    def __str__(self) -> str:
        return f"{self.label} ({self.name})"


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory on a device. It is freed with its last reference, once the work that uses it is done."""

    handle: Any
    size: int


class Device:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info

    def finish(self) -> None:
        """Waits for the work that was queued."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """The CPU is known by its identity, on a worker too."""
        return "CPU" if self is CPU else super().__reduce_ex__(protocol)


CPU = Device(DeviceInfo("cpu", 0, "NumPy"))

Launch = Callable[[int, Sequence[Any]], None]


@dataclass(frozen=True)
class BuiltKernel:
    """An argument is a Buffer, an int, a float, a NumPy scalar, or a record (`np.void`) for a struct."""

    variant: Variant
    _launch: Launch

    def run_groups(self, groups: int, *arguments: Any) -> None:
        if groups:
            self._launch(groups, [_typed(argument) for argument in arguments])

    def run_items(self, items: int, *arguments: Any) -> None:
        """Rounds up to whole work-groups, so the kernel must test its GLOBAL_ID."""
        self.run_groups(ceil_div(items, self.variant.group), *arguments)


def _typed(argument: Any) -> Any:
    kind = type(argument)
    if kind is Buffer:
        return argument.handle
    return np.int32(argument) if kind in (int, bool) else np.float32(argument) if kind is float else argument


class Accelerator(Device, ABC):
    """Work runs in the order in which it is queued. Transfers return when they are done; launches do not wait."""

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._built: dict[Kernel, BuiltKernel] = {}
        self._building = threading.Lock()

    def allocate(self, size: int) -> Buffer:
        """Its content is undefined."""
        if size > self.info.largest_buffer:
            raise DeviceError(
                f"{self.info} cannot hold a buffer of {size:,} bytes: its largest is {self.info.largest_buffer:,}. "
                "Use a smaller batch, or another device."
            )
        return Buffer(self._allocate(max(size, 4)), size)

    def upload(self, array: Array, into: Buffer | None = None, offset: int = 0) -> Buffer:
        """Copies the array, in C order, to a new buffer or to a byte offset of `into`."""
        buffer = into or self.allocate(array.nbytes)
        _check_range(buffer, offset, array.nbytes)
        if array.size:
            self._write(buffer.handle, offset, np.ascontiguousarray(array))
        return buffer

    def download(self, buffer: Buffer, shape: Shape, dtype: DTypeLike, offset: int = 0) -> Array:
        array = np.empty(shape, dtype)
        _check_range(buffer, offset, array.nbytes)
        if array.size:
            self._read(buffer.handle, offset, array.reshape(-1))
        return array

    def build(self, kernel: Kernel) -> BuiltKernel:
        """The kernel's first variant that this device can run. It is built once, on first use."""
        with self._building:
            if kernel not in self._built:
                self._built[kernel] = self._first_that_fits(kernel)
            return self._built[kernel]

    def _first_that_fits(self, kernel: Kernel) -> BuiltKernel:
        for variant in kernel.variants:
            if variant.group <= self.info.largest_group and variant.local_bytes <= self.info.local_memory:
                launch, largest_group = self._compile(kernel.name, kernel.source(variant), variant.group)
                # The registers that a kernel needs can lower its limit below the device's.
                if variant.group <= largest_group:
                    return BuiltKernel(variant, launch)
        raise DeviceError(
            f"the kernel {kernel.name} does not fit {self.info}, which has work-groups of {self.info.largest_group} "
            f"and {self.info.local_memory:,} bytes of local memory. Use another device."
        )

    def _build_failure(self, name: str, log: object) -> DeviceError:
        return DeviceError(
            f"the kernel {name} does not build on {self.info}. Update its driver, or use another device. "
            f"The driver's log:\n{log}"
        )

    def _out_of_memory(self, size: int) -> DeviceError:
        return DeviceError(f"{self.info} has no room for {size:,} more bytes. Use a smaller batch, or another device.")

    @abstractmethod
    def _allocate(self, size: int) -> Any: ...

    @abstractmethod
    def _write(self, handle: Any, offset: int, array: Array) -> None: ...

    @abstractmethod
    def _read(self, handle: Any, offset: int, array: Array) -> None: ...

    @abstractmethod
    def _compile(self, name: str, source: str, group: int) -> tuple[Launch, int]:
        """The way to launch the kernel, and the largest work-group that it can have."""


def _check_range(buffer: Buffer, offset: int, size: int) -> None:
    if not 0 <= offset <= buffer.size - size:
        raise ValueError(f"{size} bytes at {offset} do not lie in a buffer of {buffer.size}")

"""OpenCL and NVRTC for tests. Where one is absent the test skips, but not in CI."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import pytest

from dlakit.devices import find_devices, open_device

# The tests of CUDA run wherever CuPy is installed and finds a GPU.
DEVICES = ("cpu", "opencl", "cuda") if importlib.util.find_spec("cupy") else ("cpu", "opencl")


def _absent(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_device(name):
    """The opened device of one of DEVICES."""
    if name != "cpu" and not (inventory := find_devices(name)).devices:
        (_absent if name == "opencl" else pytest.skip)(inventory.absences[0])
    return open_device(name)


@functools.cache
def _nvrtc():
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else ()
    libraries = [path for folder in folders for path in Path(folder).glob("cuda_nvrtc/lib/libnvrtc.so.*")]
    return ctypes.CDLL(str(libraries[0])) if libraries else None


def compile_with_nvrtc(source, architecture="compute_75"):
    """The PTX of a CUDA source. An error or a warning fails the test, with the compiler's log."""
    nvrtc = _nvrtc() or _absent("NVRTC is absent: pip install nvidia-cuda-nvrtc-cu12")
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0

    def text(name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer.value.decode()

    # The shared headers have functions and operands that a kernel may not need.
    options = [f"--gpu-architecture={architecture}".encode(), b"--diag-suppress=177,550"]
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        log = text("ProgramLog")
        assert (status, log) == (0, ""), log
        return text("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

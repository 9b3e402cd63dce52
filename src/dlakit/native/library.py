"""Loads the C kernels, and chooses among their paths."""

import ctypes
import functools
import importlib.util
import os

from dlakit.base.errors import Error, OptionError, check_choice

LAYOUT = 1  # of the records in c/jobs.h
C_PATHS = ("portable", "avx2", "avx512-vnni")  # slowest first, numbered as in c/jobs.h
TWINS = "numpy"
_VARIABLE = "DLAKIT_KERNELS"


@functools.cache
def library() -> ctypes.CDLL:
    """ctypes releases the GIL for each call."""
    spec = importlib.util.find_spec("dlakit.native._kernels")
    loaded = ctypes.CDLL(spec.origin) if spec else None
    if loaded is None or loaded.dlakit_layout() != LAYOUT:
        raise Error(
            "dlakit's C kernels are missing, or were built from other sources. Install dlakit again with pip, "
            f"or set {_VARIABLE}={TWINS} to run slowly without them."
        )
    loaded.dlakit_run.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
    loaded.dlakit_run.restype = None
    return loaded


@functools.cache
def supported_paths() -> tuple[str, ...]:
    """The C paths that this processor can run, slowest first."""
    return tuple(path for number, path in enumerate(C_PATHS) if library().dlakit_supports(number))


def kernel_path() -> str:
    """The path that layers are prepared for: the one that DLAKIT_KERNELS names, or else the fastest."""
    wanted = os.environ.get(_VARIABLE, "").strip().lower()
    if not wanted:
        return supported_paths()[-1]
    check_choice(f"value of {_VARIABLE}", wanted, (TWINS, *C_PATHS))
    if wanted != TWINS and wanted not in supported_paths():
        choices = ", ".join((TWINS, *supported_paths()))
        raise OptionError(f"{_VARIABLE} is {wanted}, which this processor cannot run. Choose from: {choices}.")
    return wanted

"""What the targets that simulate have in common."""

import os
from contextlib import contextmanager
from unittest import mock

from dlakit.base import limits
from dlakit.native.paths import supported_paths

_LOWERED = [
    (limits.DEVICE_MEMORY, 32 << 20),
    (limits.LAYER_DATA, 2 << 20),
    (limits.LAYER_PRODUCTS, 1 << 24),
    (limits.TRACE_DATA, 4 << 20),
    (limits.DPU_TENSOR, 1 << 20),
]


@contextmanager
def small_machine(choice):
    """Takes one of the kernel paths, and lowers the limits: then only what escapes them is slow or large."""
    paths, usual = supported_paths(), [(limit, limit.most) for limit, _ in _LOWERED]
    try:
        _set(_LOWERED)
        with mock.patch.dict(os.environ, DLAKIT_KERNELS=paths[choice % len(paths)]):
            yield
    finally:
        _set(usual)


def _set(values):
    for limit, most in values:
        object.__setattr__(limit, "most", most)

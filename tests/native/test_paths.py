"""Every C path gives the bytes of the NumPy twin, and touches nothing else."""

import numpy as np
import pytest

from dlakit import native
from dlakit.native.library import supported_paths
from support.random_layers import RandomLayers

CASES = {"int8": 150, "int16": 40, "float16": 40}


def memory_after(monkeypatch, path, kind, dtype, seed, threads=1):
    monkeypatch.setenv("DLAKIT_KERNELS", path)
    layers = RandomLayers(seed, dtype)
    native.prepare(getattr(layers, kind)())(threads)
    return np.concatenate([buffer.view(np.uint8).ravel() for buffer in layers.buffers])


@pytest.mark.parametrize("dtype", CASES)
@pytest.mark.parametrize("kind", ["convolution", "pointwise", "pooling", "normalization"])
def test_every_path_equals_the_twin(monkeypatch, kind, dtype):
    for seed in range(CASES[dtype]):
        expected = memory_after(monkeypatch, "numpy", kind, dtype, seed)
        for path in supported_paths():
            found = memory_after(monkeypatch, path, kind, dtype, seed, threads=3 if seed % 8 == 0 else 1)
            np.testing.assert_array_equal(found, expected, f"{path}, seed {seed}")

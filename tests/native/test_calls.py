import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dlakit import native
from dlakit.base.errors import OptionError
from dlakit.native import paths


def cube(surfaces=1, height=4, width=4, dtype=np.int8):
    return np.zeros((surfaces, height, width, 8), dtype)


def weights(kernels=8, channels=8, dtype=np.int8):
    return native.Weights.of(np.ones((kernels, 1, 1, channels), dtype))


@pytest.mark.parametrize("threads", [1, 4])
def test_a_chain_runs_in_order_and_reads_operands_afresh(threads):
    data, addend = cube(16, 20, 20), cube(16, 1, 1)
    add = native.prepare(native.Pointwise(data, data, native.Sdp(native.Stage(addend))))
    double = native.prepare(native.Pointwise(data, data, native.Sdp(converter=native.Converter(scale=2))))
    call = native.chain([add, double, native.chain([]), add])
    addend[...] = 1
    call(threads)
    assert (data == 3).all()
    addend[...] = 10
    call(threads)
    assert (data == 36).all()


def test_threads_share_weights_and_nothing_else():
    shared = weights(128, 64)

    def run(value):
        source, out = cube(8, 30, 30) + np.int8(value), cube(16, 30, 30)
        call = native.prepare(native.Convolution(source, shared, out, truncate=6))
        for _ in range(10):
            call()
        return np.unique(out).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [[value] for value in range(8)]


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (lambda: native.Convolution(cube(), weights(channels=9), cube()), "fewer channels than the weights"),
        (lambda: native.Convolution(cube(), weights(kernels=9), cube()), "fewer channels than there are kernels"),
        (lambda: native.Convolution(cube(), weights(dtype=np.int16), cube()), "of one type"),
        (lambda: native.Convolution(cube(), weights(), cube(), stride=(0, 1)), "a step is out of range"),
        (lambda: native.Convolution(cube(), weights(), cube(), padding=(0, -1)), "the padding is out of range"),
        (lambda: native.Pointwise(cube(), cube(width=5), native.Sdp()), "of one size"),
        (lambda: native.Pointwise(cube(), cube(2), native.Sdp()), "must cover every channel"),
        (lambda: native.Pointwise(cube(), cube(), native.Sdp(native.Stage(cube(width=3)))), "of the output's size"),
        (lambda: native.Pointwise(cube(2), cube(2), native.Sdp(native.Stage(cube()))), "must cover every channel"),
        (lambda: native.Pointwise(cube(), np.broadcast_to(cube(), (1, 4, 4, 8)), native.Sdp()), "writable"),
        (lambda: native.Pooling(cube(), cube(), "max", (2, 2), (2, 2)), "every window must hold some input"),
        (lambda: native.Pooling(cube(), cube(), "max", (9, 1)), "1 to 8 wide"),
    ],
)
def test_a_layer_that_would_leave_its_arrays_cannot_be_built(build, rule):
    with pytest.raises(ValueError, match=rule):
        build()


def test_the_fastest_path_is_the_default(monkeypatch):
    monkeypatch.delenv("DLAKIT_KERNELS", raising=False)
    assert native.kernel_path() == paths.supported_paths()[-1]
    monkeypatch.setenv("DLAKIT_KERNELS", "Portable ")
    assert native.kernel_path() == "portable"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("avx", "'avx' is not a valid value of DLAKIT_KERNELS. Did you mean avx2? Choose from: numpy, portable, neon,"),
        ("avx2", "DLAKIT_KERNELS is avx2, which this processor cannot run. Choose from: numpy, portable."),
    ],
)
def test_a_path_that_cannot_run_is_refused(monkeypatch, value, message):
    monkeypatch.setattr(paths, "supported_paths", lambda: ("portable",))
    monkeypatch.setenv("DLAKIT_KERNELS", value)
    with pytest.raises(OptionError, match=re.escape(message)):
        native.kernel_path()

"""A DeviceArray against NumPy, under the same expressions."""

import numpy as np
import pytest

from dlakit.devices import to_device, to_host
from support.devices import DEVICES, require_device

X = np.random.default_rng(0).standard_normal((3, 4, 5, 6), np.float32)


def written_in_place(x):
    x = x.copy()
    x[1, ::-2, None, 2:] += x[0, :2, None, :3]
    x[2, ..., 0] = 7
    return x


EXPRESSIONS = {
    "index": lambda x: x[-1, None, ::-1, ..., 1:5:3],
    "empty": lambda x: x[:, 2:2] + 1,
    "scalar": lambda x: x[1, 2, 3, 4] * x.max(),
    "reshape_view": lambda x: x[:, 1:3].reshape(3, 2, 2, -1, 5),
    "reshape_copy": lambda x: x.transpose(3, 0, 2, 1).reshape(9, -1),
    "broadcast": lambda x: np.broadcast_to(x[:, :1], X.shape).reshape(12, 30) - X[0, 0].ravel(),
    "memory_order": lambda x: (x.transpose(1, 3, 0, 2) * 2).reshape(-1),
    "mean": lambda x: x.T.mean((0, -1), keepdims=True),
    "long_sum": lambda x: np.broadcast_to(abs(x), (3000, *X.shape)).mean(),
    "concatenate": lambda x: np.concatenate([x, x[:, ::-1, :2]], 2),
    "pad": lambda x: np.pad(np.pad(x, [(0, 0), (0, 0), (2, 1), (0, 3)], "reflect"), [(1, 0)] * 4, constant_values=2),
    "repeat": lambda x: x.repeat(3, 2),
    "in_place": written_in_place,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("device", DEVICES[1:])
def test_expression(name, device):
    found, wanted = to_host(EXPRESSIONS[name](to_device(require_device(device), X))), EXPRESSIONS[name](X)
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=1e-6)


def test_it_never_leaves_its_device_unasked():
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(to_device(require_device("opencl"), X))

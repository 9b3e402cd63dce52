"""Against what real Caffe gave."""

import re

import numpy as np
import pytest

from dlakit.compat import caffe
from support.caffe_nets import copy_case
from support.reference import SHARED


def cases(kind):
    return pytest.mark.parametrize(
        "name", sorted(path.name for path in SHARED.glob(f"data/caffe/{kind}/*/")) or ["none"]
    )


def assert_close(found, wanted, what):
    assert found.shape == wanted.shape, what
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, err_msg=what)


def assert_parameters(net, case):
    keys = [key for key in case if key.startswith("param/")]
    assert len(keys) >= sum(map(len, net.params.values())) - 2
    for key in keys:
        _, layer, index = key.split("/")
        assert_close(net.params[layer][int(index)].data, case[key], key)


@cases("layers")
def test_layer(data, name, device):
    folder = data / "caffe/layers" / name
    case = np.load(folder / "case.npz")
    groups = {}
    for key in case:
        kind, _, blob = key.partition("/")
        groups.setdefault(kind, {})[blob] = case[key]
    net = caffe.Net(folder / "net.prototxt", caffe.TEST, weights=folder / "net.caffemodel")
    outputs = net.forward(**groups.pop("input"))
    assert outputs.keys() == groups["output"].keys()
    gradients = net.backward(**groups.pop("output_grad")) if "output_grad" in groups else {}
    blobs = {f"{layer}/{index}": blob for layer, own in net.params.items() for index, blob in enumerate(own)}
    found = {
        "output": outputs,
        "input_grad": gradients,
        "param_grad": {key: blob.diff for key, blob in blobs.items()},
        "param_after": {key: blob.data for key, blob in blobs.items()},
    }
    for kind, arrays in groups.items():
        for key, wanted in arrays.items():
            assert_close(found[kind][key], wanted, f"{kind}/{key}")


@cases("solvers")
def test_solver(data, name, device, capsys):
    case = copy_case(data / "caffe/solvers" / name)
    solver = caffe.get_solver("solver.prototxt")
    solver.net.copy_from("init.caffemodel")
    solver.solve()
    log = capsys.readouterr().err
    assert_close(np.array(re.findall(r"iters\), loss = (\S+)", log), float), case["loss"], "loss")
    np.testing.assert_allclose(np.array(re.findall(r"lr = (\S+)", log), float), case["lr"], rtol=2e-5)
    assert_parameters(caffe.Net("train.prototxt", "final_iter_20.caffemodel", caffe.TRAIN), case)


def test_resuming_from_caffes_own_state(data, device):
    case = copy_case(data / "caffe/solvers/sgd_inv_lenet")
    solver = caffe.SGDSolver("solver.prototxt")
    solver.restore("resume_iter_10.solverstate")
    assert solver.iter == 10
    solver.solve()
    assert solver.iter == 20
    assert_parameters(solver.net, case)

"""Models, calibration and fallback on a device, against the CPU and recorded outputs."""

import numpy as np
import pytest

import dlakit
from dlakit.devices import open_device
from support.commands import dlakit as command
from support.demo import MODEL, SCALE, SEVEN
from support.devices import DEVICES, require_device
from support.onnx_models import assert_same_outputs, write_model


@pytest.fixture(params=DEVICES[1:])
def device(request):
    return require_device(request.param).info.label


@pytest.fixture
def launches(device, monkeypatch):
    """The kernels that the device is asked for."""
    opened, names = open_device(device), []
    build = opened.build
    monkeypatch.setattr(opened, "build", lambda kernel: names.append(kernel.name) or build(kernel))
    return names


def test_recorded_blocks(data, device):
    folders = sorted(data.glob("onnx_blocks/*/"))
    assert folders
    # A QDQ model rounds, so the last bit of a sum can move a result by a whole step.
    for folder in (folder for folder in folders if not folder.name.startswith("qdq")):
        case, model = np.load(folder / "case.npz"), dlakit.load_model(folder / "model.onnx")
        batch = case.get("input", {tensor.name: case.get(f"input/{tensor.name}") for tensor in model.inputs})
        wanted = {tensor.name: case[f"output/{tensor.name}"] for tensor in model.outputs}
        assert_same_outputs(model.run(batch, device=device), wanted)


def test_calibration_and_fallback(tmp_path, device, launches):
    body = "c = Conv(x, w); m = MatMul(c, c); y = Conv(m, v)"
    model = dlakit.load_model(write_model(tmp_path, "float[1,3,9,9] x", body, w=(8, 3, 3, 3), v=(4, 8, 1, 1)))
    batch = np.random.default_rng(0).standard_normal((8, 3, 9, 9), np.float32)
    options = {"target": "nv_small", "calibration": batch, "allow_fallback": True}
    on_cpu = dlakit.compile(model, **options)
    assert not launches
    dlakit.compile(model, **options, device=device).save(tmp_path / "a.nvdla")
    assert "tiled_product" in launches
    program = dlakit.load_program(tmp_path / "a.nvdla", device=device)
    launches.clear()
    step = on_cpu.outputs[0].scale
    np.testing.assert_allclose(program.run(batch, threads=2)["y"], on_cpu.run(batch)["y"], atol=1.01 * step)
    assert "tiled_product" in launches


def test_commands_take_a_device(device, launches):
    assert command("run", *MODEL, SEVEN, *SCALE, "--device", device, "--json").json[0]["top"][0]["class"] == 7
    assert launches
    assert "'tpu' is not a valid device" in command("run", *MODEL, SEVEN, "--device", "tpu").refusal

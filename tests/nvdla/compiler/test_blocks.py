"""Blocks as the real exporters write them, against onnxruntime's recorded outputs."""

import numpy as np
import pytest

import dlakit
from dlakit.nvdla.hardware.configs import CONFIGS
from support.reference import cases
from support.sketches import relative_error


def arrays(recording, key):
    if key in recording:
        return recording[key]
    return {name.split("/", 1)[1]: recording[name] for name in recording if name.startswith(f"{key}/")}


def worst_error(folder, scratch, *, calibrated, **options):
    recording = np.load(folder / "case.npz")
    calibration = arrays(recording, "calibration") if calibrated else None
    dlakit.compile(dlakit.load_model(folder / "model.onnx"), calibration=calibration, **options).save(scratch / "block")
    found, expected = (
        dlakit.load_program(scratch / "block").run(arrays(recording, "input")),
        arrays(recording, "output"),
    )
    assert found.keys() == expected.keys()
    return max(relative_error(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("target", CONFIGS)
@pytest.mark.parametrize("folder", cases("onnx_blocks/*"))
def test_int8(data, tmp_path, folder, target):
    assert worst_error(folder, tmp_path, calibrated=True, target=target) < 0.1


@pytest.mark.parametrize("folder", cases("onnx_blocks/*"))
def test_fp16_needs_no_calibration(data, tmp_path, folder):
    # That recording holds int8 rounding.
    tolerance = 0.03 if folder.name == "qdq_resnet" else 0.01
    assert worst_error(folder, tmp_path, calibrated=False, target="nv_full", precision="fp16") < tolerance


@pytest.mark.parametrize("input_format", ["feature", "image"])
def test_a_qdq_model_brings_its_own_scales(data, tmp_path, input_format):
    folder = data / "onnx_blocks/qdq_resnet"
    assert worst_error(folder, tmp_path, calibrated=False, target="nv_small", input_format=input_format) < 0.02

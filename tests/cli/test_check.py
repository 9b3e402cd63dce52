import dataclasses

import dlakit as api
from support.commands import dlakit
from support.demo import PROTOTXT
from support.onnx_models import write_model


def test_json_is_the_report():
    found = dlakit("check", PROTOTXT, "--target", "Orin", "--precision", "INT8", "--tensorrt", "10.3.0", "--json").json
    report = api.check(api.load_model(PROTOTXT), target="orin", precision="int8", tensorrt="10.3")
    assert found == dataclasses.asdict(report)
    assert (found["tensorrt"], found["subgraphs"], found["cycles"]) == ("10.3", 1, None)
    assert found["notes"][0].startswith("Jetson placements are predictions")


def test_text_for_nvdla():
    lines = dlakit(
        "check", PROTOTXT, "--target", "nv_small", "--clock", "100MHz", "--fail-on-fallback"
    ).text.splitlines()
    assert lines[0].split() == ["layer", "op", "placement", "cycles", "MAC", "use", "traffic", "bound", "reason"]
    assert lines[10].split()[:3] == ["prob", "Softmax", "fallback"]
    assert lines[12] == "nv_small, int8: 9 of 10 layers on the accelerator, in 1 subgraph; 1 fallback."
    assert " ms at 100 MHz" in lines[-1]


def test_a_fallback_fails_only_with_the_flag(tmp_path):
    path = write_model(tmp_path, "float[1, 4, 6, 6] x", "r = Relu(x); e = Erf(r); y = Relu(e)")
    text = dlakit("check", path, "--target", "xavier").text
    assert "e (Erf) falls back: it computes erf, and TensorRT has no DLA layer for that [operator, documented: " in text
    assert "r -> e (fallback): 288 B" in text
    assert "are predictions" in text
    finished = dlakit("check", path, "--target", "xavier", "--fail-on-fallback", "--json")
    assert finished.refusal == "--fail-on-fallback is set, and 1 layer cannot run on xavier: e."
    assert finished.out.startswith("{")


def test_nothing_is_written_over_the_model(tmp_path):
    path = write_model(tmp_path, "float[1, 4, 6, 6] x", "y = Relu(x)")
    for flag in ("--fix", "--html"):
        assert "also needs it" in dlakit("check", path, "--target", "orin", flag, path).refusal

import numpy as np
import pytest

from support.commands import dlakit
from support.loadables import Sketch, adder


@pytest.fixture
def path(tmp_path):
    sketch = Sketch()
    x = sketch.tensor("x", 3, 6, 6, scale=0.5)
    y = sketch.convolve(x, np.ones((10, 3, 5, 5), np.int8), "[bold]conv", pool=True, shape=(1, 10))
    (tmp_path / "net.nvdla").write_bytes(sketch.build([x], [sketch.softmax(y, "prob")]))
    return tmp_path / "net.nvdla"


def test_json(path):
    report = dlakit("inspect", path, "--json").json
    assert (report["target"], report["outputs"][0]["shape"]) == ("nv_small", [1, 10])
    described = {"name": "x", "shape": [1, 3, 6, 6], "dtype": "int8", "scale": 0.5, "zero_point": 0}
    assert report["inputs"] == [described | {"layout": "NC/8HW8", "size": 288}]
    assert [(row["engines"], row["work"], row["names"]) for row in report["layers"]] == [
        ("CONV+SDP+PDP", "5x5/1, max 2x2/2", ["[bold]conv"]),
        ("CPU", "softmax", ["prob"]),
    ]
    assert {"holds": "weights", "space": "dram", "regions": 1, "bytes": 752} in report["memory"]
    assert "operations" not in report


def test_disassembly(path):
    text = dlakit("inspect", path, "--disassemble", "--pixel-scale", "1/255").text
    for words in ("pixel / 255", "engine PDP  names [bold]conv", "method=MAX", "dst: memory=FLY", "kind=softmax"):
        assert words in text
    operations = dlakit("inspect", path, "--disassemble", "--json").json["operations"]
    assert operations[1]["fields"]["signals"] == {"0": "ENABLED"}


def test_a_loadable_that_breaks_a_rule_is_listed_and_then_refused(tmp_path):
    (tmp_path / "bad.nvdla").write_bytes(adder(number=40000))
    finished = dlakit("inspect", tmp_path / "bad.nvdla", "--disassemble")
    assert "alu_operand=40000" in finished.out
    assert "cannot hold 40000" in finished.refusal


def test_every_one_of_nvidias_loadables_disassembles(data):
    engines = set()
    for each in [*data.glob("nvdla/regression/flatbufs/kmd/*/*"), *data.glob("nvdla/loadables/lenet*/model.nvdla")]:
        assert "\noperations\n" in dlakit("inspect", each, "--disassemble").text
        engines |= {row["engines"] for row in dlakit("inspect", each, "--json").json["layers"]}
    assert engines == {"BDMA", "CDP", "CONV+SDP", "CPU", "PDP", "RUBIK", "SDP"}

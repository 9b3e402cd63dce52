from pathlib import Path

from support.commands import dlakit
from support.demo import PROTOTXT, WEIGHTS


def test_demo_reads_its_seven():
    finished = dlakit("demo")
    assert "reads this digit as 7\n" in finished.text
    assert finished.err == ""
    assert dlakit("demo", "--json").json[0]["top"][0]["class"] == 7


def test_demo_ships_the_examples_network():
    assert PROTOTXT.read_text() == (Path(__file__).parents[2] / "examples/lenet/lenet.prototxt").read_text()
    assert WEIGHTS.stat().st_size < 500_000

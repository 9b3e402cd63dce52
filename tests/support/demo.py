"""The demo's trained network, which every checkout has."""

import json

from dlakit.cli.demo import FILES
from support.commands import dlakit

PROTOTXT, WEIGHTS, TABLE, SEVEN = (
    FILES / name for name in ("lenet.prototxt", "lenet.caffemodel", "lenet.json", "seven.pgm")
)
MODEL = (PROTOTXT, "--weights", WEIGHTS)
SCALE = ("--pixel-scale", "1/255")


def edited_table(folder, **factors):
    """The demo's table with some scales multiplied, and those whose factor is None removed."""
    table = json.loads(TABLE.read_text())
    for name, factor in factors.items():
        if factor is None:
            del table[name]
        else:
            table[name]["scale"] *= factor
    (folder / "edited.json").write_text(json.dumps(table))
    return folder / "edited.json"


def compile_demo(destination, *options, table=TABLE):
    finished = dlakit(
        "compile", *MODEL, "--target", "nv_small", "--calibration-table", table, *options, "-o", destination
    )
    assert finished.status == 0, finished.err
    return destination

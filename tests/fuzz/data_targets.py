"""Calibration tables, label lists, arrays, databases and sheets."""

from dlakit.quantize.tables import read_table
from fuzz.mutations import mutate_text
from fuzz.rig import Target, saved
from support.demo import TABLE


def table(data, folder):
    with saved(data, folder / "table.json") as path:
        read_table(path)


def table_seeds(folder):
    return [TABLE.read_bytes(), b"TRT-8601-EntropyCalibration2\ndata: 3c010a14\nconv1: 3d0f5c29\n"]


TARGETS = [Target("tables", table, table_seeds, mutate_text, quick_runs=20)]

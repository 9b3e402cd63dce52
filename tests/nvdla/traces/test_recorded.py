"""NVIDIA's own traces, and those recorded from its C model and RTL."""

import csv
import shutil
import tarfile

import pytest

from dlakit.base.errors import HardwareError
from dlakit.nvdla.hardware.configs import CONFIGS
from dlakit.nvdla.traces.player import play_trace
from support.commands import dlakit


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture(scope="module")
def nvidia(data, tmp_path_factory):
    """Each trace that the C model reproduces, with its target."""
    folder = tmp_path_factory.mktemp("nvidia")
    with tarfile.open(data / "nvdla/nvidia_traces/traces.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    traces = []
    for row in rows(data / "nvdla/nvidia_traces/traces.tsv"):
        home = folder / "traces" / row["config"] / row["name"]
        if row["cmod_reproduces"] == "yes":
            if row["missing_files"] != "-":
                (home / row["missing_files"]).touch()  # the goldens of the image traces hold on zeros
            v1 = row["config"] == "nvdlav1"
            traces.append((home / "input.txn", "nv_full") if v1 else (home / f"{row['name']}.cfg", row["config"]))
    yield traces
    shutil.rmtree(folder)


def needs_ew(path, target):
    return "_ew_" in path.name and not CONFIGS[target].has_ew


def assert_passes(path, target):
    outcome = play_trace(path, CONFIGS[target])
    assert outcome.checks and outcome.layers and not outcome.failures, path


def test_nvidias_traces(nvidia):
    assert len(nvidia) == 279
    for path, target in nvidia:
        assert_passes(path, "nv_small_256_full" if needs_ew(path, target) else target)


def test_traces_that_use_ew_are_refused_where_there_is_none(nvidia):
    refused = [(path, target) for path, target in nvidia if needs_ew(path, target)]
    assert len(refused) == 8
    for path, target in refused:
        with pytest.raises(HardwareError, match=f"{target} has no EW stage"):
            play_trace(path, CONFIGS[target])


def test_recorded_traces(data):
    folder = data / "nvdla/recorded_traces"
    table = rows(folder / "traces.tsv")
    assert len(table) == 202
    for row in table:
        assert_passes(folder / row["config"] / row["name"] / f"{row['name']}.cfg", row["config"])


def test_a_changed_setting_gives_the_first_differing_address(data, tmp_path):
    trace = shutil.copytree(data / "nvdla/recorded_traces/nv_small/reuse_001", tmp_path / "t") / "reuse_001.cfg"
    trace.chmod(0o644)
    text, enable = trace.read_text(), "reg_write(NVDLA_SDP.D_OP_ENABLE_0"
    before, _, after = text.rpartition(enable)
    trace.write_text(f"{before}reg_write(NVDLA_SDP.D_CVT_OFFSET_0, 9);\n{enable}{after}")
    assert "the first at dram address 0x80a4f8d0" in dlakit("trace", trace, "--target", "nv_small").refusal
    trace.write_text(text.replace("0xdca00ed0", "0xdca00ed1"))
    message = dlakit("trace", trace, "--target", "nv_small").refusal
    assert "is 0xdca00ed0, expected 0xdca00ed1; the bytes match expected.bin" in message

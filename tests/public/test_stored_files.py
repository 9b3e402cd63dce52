"""Files that earlier releases wrote give what they gave then. Nothing in `releases/` is ever made again."""

import json
import re
import shutil
import zipfile

import pytest

import dlakit
from support import commands, stored_files
from support.stored_files import RECORD, RELEASES

READINGS = {folder.name: json.loads((folder / RECORD).read_text()) for folder in sorted(RELEASES.iterdir())}
FIRST = RELEASES / "1.0.0"


def assert_holds(found, recorded, where):
    """A later release may say more, and another processor may round a float sum otherwise."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), where
        for position, pair in enumerate(zip(found, recorded, strict=True)):
            assert_holds(*pair, f"{where}[{position}]")
    else:
        assert found == (pytest.approx(recorded, 1e-5, 1e-5) if isinstance(recorded, float) else recorded), where


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIRST, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in READINGS for name in READINGS[release]])
def test_a_file_of_an_earlier_release_opens_whole(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES / release, tmp_path / "copy"))
    assert_holds(stored_files.read(name), READINGS[release][name], name)


def test_each_feature_release_has_left_its_files():
    assert dlakit.__version__.rpartition(".")[0] + ".0" in READINGS, "run: python -m support.stored_files"


def test_a_newer_loadable_is_refused_as_such(first_release):
    path = first_release / "softmax.nvdla"
    path.write_bytes(path.read_bytes().replace(b'"format_version":1', b'"format_version":9'))
    assert re.search("softmax.nvdla.* was written by a newer dlakit", commands.dlakit("inspect", path).refusal)


def test_keys_that_a_later_release_adds_to_a_loadable_are_ignored(first_release):
    path = first_release / "softmax.nvdla"
    before, known = dlakit.load_program(path).preprocessing, b'"pixel_scale":0.00392156862745098'
    assert known in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(known, b'"pixel_scale":0.5,"new":0'.ljust(len(known))))
    after = dlakit.load_program(path).preprocessing
    assert (after.pixel_scale, after.channel_order) == (0.5, before.channel_order)


def test_a_newer_engine_is_refused_as_such(first_release):
    with zipfile.ZipFile("newer.engine", "w") as archive:
        archive.writestr("dlakit-engine.json", '{"version": 9, "all else": "has changed"}')
    assert "newer.engine was written by a newer" in commands.dlakit("trtexec", "--loadEngine=newer.engine").refusal


def test_a_newer_export_is_refused_as_such_and_left_alone(first_release):
    manifest = first_release / "cfg_trace/manifest.json"
    manifest.write_text(newer := json.dumps(json.loads(manifest.read_text()) | {"dlakit_export": 9}))
    refusal = commands.dlakit("export", "softmax.nvdla", "--format", "trace", "-o", "cfg_trace").refusal
    assert "manifest.json was written by a newer dlakit" in refusal
    assert manifest.read_text() == newer

"""What is public stays. DLAKIT_UPDATE_DOCS=1 adds new lines to the lists in `interface/`, and never removes one."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dlakit
from support import commands, surface
from support.demo import MODEL, PROTOTXT, SEVEN


@pytest.mark.parametrize("part", ["python_names", "command_lines", "old_tools", "json_keys", "firmware"])
def test_nothing_public_is_removed_or_added_unawares(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(__file__).with_name("interface") / f"{part}.txt"
    present, promised = set(getattr(surface, part)()), set(path.read_text().splitlines())
    assert sorted(promised - present) == [], "these are public, and must keep working"
    if os.environ.get("DLAKIT_UPDATE_DOCS"):
        path.write_text("".join(f"{line}\n" for line in sorted(present)))
    else:
        assert sorted(present - promised) == [], "to make these public for good, run with DLAKIT_UPDATE_DOCS=1"


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (0, ("run", *MODEL, SEVEN)),
        (1, ("run", PROTOTXT, SEVEN)),
        (1, ("check", PROTOTXT, "--target", "nv_tiny")),
        (2, ("run", "--no-such-flag")),
        (1, ("trtexec", "--onnx=none.onnx")),
        (1, ("caffe", "train", "-solver", "none.prototxt")),
        (2, ("caffe", "no-such-verb")),
    ],
)
def test_exit_status(status, arguments):
    assert commands.dlakit(*arguments).status == status


def test_the_package_shows_only_its_public_names():
    assert {name for name in dir(dlakit) if not name.startswith("_")} == set(dlakit.__all__) - {"__version__"}


def test_no_module_takes_the_place_of_a_public_function():
    for module in surface.public_modules():
        for name in module.__all__:
            places = [Path(folder) / name for folder in getattr(module, "__path__", ())]
            if any(place.is_dir() or place.with_suffix(".py").exists() for place in places):
                assert inspect.ismodule(getattr(module, name)), name


def test_importing_the_package_loads_no_library():
    script = "import sys, dlakit; dlakit.__version__, dlakit.Error; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "onnx", "typer"}.isdisjoint(loaded)

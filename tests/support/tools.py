"""Programs that tests start."""

import os
import shlex
import shutil
import sys

import pytest

_ENTRY_POINTS = {
    "dlakit": "dlakit.cli.main",
    "nvdla_compiler": "dlakit.compat._nvdla_compiler",
    "nvdla_runtime": "dlakit.compat._nvdla_runtime",
}


def require_program(name):
    """Where it is absent the test skips, but not in CI."""
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on the PATH")


def path_with_commands(folder):
    """A PATH on which `python` and dlakit's commands are those under test, whether or not a venv is active."""
    folder.mkdir(exist_ok=True)
    lines = {name: [sys.executable, "-Pc", f"from {home} import main; main()"] for name, home in _ENTRY_POINTS.items()}
    for name, line in {**lines, "python": [sys.executable]}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(line)} "$@"\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"

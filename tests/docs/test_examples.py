import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from support import manual
from support.devices import require_device
from support.stand_ins import write_stand_ins
from support.tools import path_with_commands, require_program

CROSS_COMPILER = "riscv64-unknown-elf-gcc"


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    with contextlib.chdir(folder):
        write_stand_ins()
    return folder


@pytest.mark.parametrize("page", [page for page in manual.PAGES if any(block.runs for block in manual.blocks(page))])
def test_the_examples_run(page, stand_ins, tmp_path):
    code = "".join(block.code for block in manual.blocks(page) if block.runs)
    if CROSS_COMPILER in code:
        require_program(CROSS_COMPILER)
    if "gpu" in code or "opencl" in code:
        require_device("opencl")
    finished = subprocess.run(
        [sys.executable, "-P", manual.__file__, page],
        cwd=shutil.copytree(stand_ins, tmp_path / "work"),
        env=os.environ | {"PATH": path_with_commands(tmp_path / "bin")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if finished.returncode:
        pytest.fail(finished.stdout[-3000:], pytrace=False)


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_block_says_whether_it_is_an_example(page):
    for block in manual.blocks(page):
        assert block.language in (*manual.RUNNABLE, *manual.SHOWN), f"{page}:{block.line} needs a fence and a language"
        if block.language == "python":
            compile(block.code, page, "exec")
        if block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)

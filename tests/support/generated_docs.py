"""Keeps the generated part of a page in step with the code. DLAKIT_UPDATE_DOCS=1 rewrites it."""

import os
from pathlib import Path

START, END = "<!-- generated -->\n", "<!-- end of generated -->\n"


def assert_current(page, lines):
    path = Path(__file__).resolve().parents[2] / "docs" / page
    before, rest = path.read_text().split(START)
    wanted = before + START + "\n".join(["", *lines, "", ""]) + END + rest.split(END)[1]
    if os.environ.get("DLAKIT_UPDATE_DOCS"):
        path.write_text(wanted)
    assert path.read_text() == wanted, f"docs/{page} is out of date: run this test with DLAKIT_UPDATE_DOCS=1"

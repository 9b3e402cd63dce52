"""The manual's pages, and the examples on them.

A block fenced as `sh` or `python` is an example. It runs unless `<!-- not run: REASON -->` stands just above it.
"""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from dlakit.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
RUNNABLE, SHOWN = ("sh", "python"), ("text", "json", "c")


@dataclass
class Block:
    line: int
    language: str
    code: str
    excuse: str | None

    @property
    def runs(self):
        return self.language in RUNNABLE and not self.excuse


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page):
    found = tokens(page)
    for before, token in zip([None, *found], found, strict=False):
        if token.type in ("fence", "code_block"):
            excuse = before and before.type == "html_block" and re.match(r"\s*<!-- not run: (.+) -->", before.content)
            yield Block(token.map[0] + 1, token.info, token.content, excuse[1] if excuse else None)


def run_examples(page):
    """In order, in the current folder. The Python blocks share their names."""
    names = {"__name__": "example"}
    for block in blocks(page):
        if block.runs and block.language == "sh":
            print(f"{page}:{block.line}", flush=True)
            _run_shell(block.code)
        elif block.runs:
            exec(compile("\n" * block.line + block.code, ROOT / page, "exec"), names)


def _run_shell(code):
    """Starting Python would take most of the time, so a block of nothing but plain dlakit commands runs in here."""
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
    if not all(words[:1] == ["dlakit"] and all(shlex.quote(word) == word for word in words) for words in lines):
        subprocess.run(["bash", "-eux", "-o", "pipefail", "-c", code], check=True)
        return
    for words in lines:
        print("+", *words, flush=True)
        try:
            main(words[1:])
        except SystemExit as ended:
            if ended.code:
                raise


if __name__ == "__main__":
    run_examples(sys.argv[1])

"""Runs the commands from their entry points, in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from dlakit.cli.main import main


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def text(self):
        assert self.status == 0, self.err
        return self.out

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def refusal(self):
        """The message of a command that was refused, and that did not merely crash."""
        assert self.status == 1, self.out + self.err
        assert "error: " in self.err
        assert "a bug in dlakit" not in self.err
        return self.err.split("error: ", 1)[1].strip()


def run_entry_point(entry_point, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        entry_point([str(argument) for argument in arguments])
    return Finished(ended.value.code or 0, out.getvalue(), err.getvalue())


def dlakit(*arguments):
    return run_entry_point(main, *arguments)

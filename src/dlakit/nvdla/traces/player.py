"""Plays a trace of either format."""

from pathlib import Path

from dlakit.base.errors import FileError
from dlakit.base.files import PathLike
from dlakit.nvdla.hardware.configs import Config
from dlakit.nvdla.traces.bench import Bench, Outcome
from dlakit.nvdla.traces.cfg import play_cfg
from dlakit.nvdla.traces.txn import play_txn


def play_trace(path: PathLike, config: Config) -> Outcome:
    """A check that fails is part of the outcome. A trace that cannot be played to its end raises."""
    play = {".cfg": play_cfg, ".txn": play_txn}.get(Path(path).suffix.lower())
    if play is None:
        raise FileError(f"{path} is not a register trace. Give a .cfg file, or an input.txn.")
    return play(Bench(Path(path), config))

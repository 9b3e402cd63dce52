"""Layers made ready to run."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from dlakit.native.jobs import Job
from dlakit.native.layers import Layer
from dlakit.native.library import TWINS, kernel_path, library
from dlakit.native.packing import aligned_bytes
from dlakit.native.twins import run_twin


@dataclass(frozen=True)
class _Step:
    layer: Layer
    job: Job | None  # None leaves the layer to its twin


class Call:
    """Layers that run in order. It keeps their arrays alive, and reads all but weights and LUTs afresh each time."""

    def __init__(self, steps: list[_Step]) -> None:
        self._steps = steps
        jobs = [step.job for step in steps if step.job is not None]
        self._addresses = array("q", [job.address for job in jobs])
        self._scratch_size = max((job.scratch_size for job in jobs), default=0)

    def __call__(self, threads: int = 1) -> None:
        """Each layer is shared among `threads`. The result does not depend on their number."""
        if len(self._addresses) < len(self._steps):
            for step in self._steps:
                run_twin(step.layer)
        elif self._steps:
            scratch = aligned_bytes(self._scratch_size)
            library().dlakit_run(*self._addresses.buffer_info(), scratch.ctypes.data, threads)


def prepare(layer: Layer) -> Call:
    path = kernel_path()
    return Call([_Step(layer, None if path == TWINS else Job(layer, path))])


def chain(calls: Iterable[Call]) -> Call:
    """One call that does the work of many, with no return to Python in between."""
    return Call([step for call in calls for step in call._steps])

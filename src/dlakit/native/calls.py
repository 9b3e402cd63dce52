"""Layers made ready to run."""

from collections.abc import Iterable
from dataclasses import dataclass

from dlakit.native.jobs import Job, JobList
from dlakit.native.layers import Layer
from dlakit.native.library import TWINS
from dlakit.native.paths import kernel_path


@dataclass(frozen=True)
class _Step:
    layer: Layer
    job: Job | None  # None leaves the layer to its twin


class Call:
    """Layers that run in order. It keeps their arrays alive, and reads all but weights and LUTs afresh each time."""

    def __init__(self, steps: list[_Step]) -> None:
        self._steps = steps
        jobs = [step.job for step in steps if step.job is not None]
        self._jobs = JobList(jobs) if jobs and len(jobs) == len(steps) else None

    def __call__(self, threads: int = 1) -> None:
        """Each layer is shared among `threads`. The result does not depend on their number."""
        if self._jobs:
            self._jobs.run(threads)
            return
        from dlakit.native.twins import run_twin

        for step in self._steps:
            run_twin(step.layer)


def prepare(layer: Layer) -> Call:
    path = kernel_path()
    return Call([_Step(layer, None if path == TWINS else Job(layer, path))])


def chain(calls: Iterable[Call]) -> Call:
    """One call that does the work of many, with no return to Python in between."""
    return Call([step for call in calls for step in call._steps])

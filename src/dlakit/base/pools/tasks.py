"""What runs on a worker. Dask holds these objects, so they go when the job ends or its process dies."""

import pickle
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from dlakit.base.errors import Error
from dlakit.base.notices import holding_notices
from dlakit.base.pools.pool import one_blas_thread


@dataclass
class Outcome:
    value: Any = None
    error: BaseException | None = None
    notices: list[str] = field(default_factory=list)
    lacks_part: bool = False
    """A worker that came back at its old address has lost its parts."""


class Shelf(dict[int, Any]):
    """A worker's parts, by number."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("tasks change a shelf, so Dask must not spill it to disk")


class Job:
    """A function that each worker unpickles once, and that its threads share."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._function: Callable[..., Any] | None = None
        self._loading = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self._pickled,)

    def __call__(self, shelf: Shelf, item: bytes, part_number: int | None, part: bytes | None) -> bytes:
        outcome = Outcome()
        with holding_notices(outcome.notices):
            try:
                if part_number is None:
                    outcome.value = self._load()(pickle.loads(item))
                elif part is None and part_number not in shelf:
                    outcome.lacks_part = True
                else:
                    if part is not None:
                        shelf[part_number] = pickle.loads(part)
                    outcome.value = self._load()(shelf[part_number], pickle.loads(item))
            except (Error, MemoryError) as error:
                outcome.error = error
        return pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)

    def _load(self) -> Callable[..., Any]:
        with self._loading:
            if self._function is None:
                self._function = pickle.loads(self._pickled)
                # Dask gives each task one core, and so does `dask worker` to BLAS unless it has no nanny.
                one_blas_thread()
            return self._function


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """In the worker's own folder, which is cleared even if the worker is killed."""
    import distributed

    return tempfile.TemporaryDirectory(dir=distributed.get_worker().local_directory)

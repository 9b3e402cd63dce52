"""Hands items to Dask's workers, and hands them out again when a worker is lost.

Each task is tied to a worker that is chosen here. Left to itself, Dask would move a k-means' samples to whichever
worker is idle, and would drop a worker's loaded program whenever its queue ran dry.
"""

import concurrent.futures
import operator
import pickle
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle

from dlakit.base.errors import Error
from dlakit.base.notices import notice
from dlakit.base.pools.connection import Connection
from dlakit.base.pools.pool import P, Pool, R, T, WorkerError
from dlakit.base.pools.roster import POLL_SECONDS, Member, Roster
from dlakit.base.pools.tasks import Job, Outcome

# For each thread of the pool: tasks that its worker has, and results that may wait for an earlier one.
_QUEUED, _AHEAD = 2, 4
_MOST_BYTES_UNDER_WAY = 1 << 30
_MOST_LOSSES = 3


class DaskPool(Pool):
    remote = True

    def __init__(self, connection: Connection) -> None:
        self._connection, self._roster = connection, Roster(connection)

    @property
    def threads(self) -> int:
        return sum(member.threads for member in self._roster.ready) or 1

    def map(self, function: Callable[[T], R], items: Iterable[T], *, floats: bool = False) -> Generator[R, None, None]:
        return _Round(self._connection, self._roster, function, None).results(items)

    def map_parts(self, function: Callable[[P, T], R], part: Callable[[int], P], items: Iterable[T]) -> Iterator[R]:
        return _Round(self._connection, self._roster, function, part).results(items)


@dataclass(eq=False)
class _Task:
    number: int
    item: bytes
    outcome: Outcome | None = None
    size: int = 0
    losses: int = 0


class _Round:
    """One call of `map`."""

    def __init__(
        self, connection: Connection, roster: Roster, function: Callable[..., Any], part: Callable[[int], Any] | None
    ) -> None:
        self._connection, self._roster, self._part = connection, roster, part
        # The scheduler keeps this task, so it can serve late workers too. They fetch it from one another.
        self._job = connection.submit(None, bytes, pickle.dumps(Job(cloudpickle.dumps(function))))
        self._loaded: dict[Member, Any] = {}
        self._unsent: deque[_Task] = deque()
        self._sent: dict[concurrent.futures.Future[bytes], tuple[_Task, Member]] = {}
        self._queued: Counter[Member] = Counter()

    def results(self, items: Iterable[Any]) -> Generator[Any, None, None]:
        tasks, order = _tasks(items), deque[_Task]()
        try:
            while True:
                self._roster.update()
                self._collect()
                while order and (outcome := order[0].outcome):
                    order.popleft()
                    for message in outcome.notices:
                        notice(message)
                    if outcome.error:
                        raise outcome.error
                    yield outcome.value
                room = _AHEAD * sum(member.threads for member in self._roster.ready) - len(order)
                if self._send_waiting() and room > 0 and (task := next(tasks, None)):
                    order.append(task)
                    self._unsent.extend([] if task.outcome else [task])
                elif order:
                    concurrent.futures.wait(self._sent, POLL_SECONDS, concurrent.futures.FIRST_COMPLETED)
                elif room > 0:
                    return
        finally:
            for answer in self._sent:
                answer.cancel()

    def _send_waiting(self) -> bool:
        """False if some must go on waiting."""
        while self._unsent:
            member = self._choose(self._unsent[0])
            if not member or sum(task.size for task, _ in self._sent.values()) > _MOST_BYTES_UNDER_WAY:
                return False
            self._send(self._unsent.popleft(), member)
        return True

    def _choose(self, task: _Task) -> Member | None:
        ready = self._roster.ready
        if self._part:
            return min(
                ready, key=lambda each: (task.number not in each.parts, len(each.parts) / each.threads), default=None
            )
        free = (member for member in ready if self._queued[member] < _QUEUED * member.threads)
        return min(free, key=lambda member: self._queued[member] / member.threads, default=None)

    def _send(self, task: _Task, member: Member) -> None:
        submit, part = self._connection.submit, None
        if member not in self._loaded:
            self._loaded[member] = submit(member.address, pickle.loads, self._job)
        if self._part and task.number not in member.parts:
            part = pickle.dumps(self._part(task.number), pickle.HIGHEST_PROTOCOL)
            member.parts.add(task.number)
        arguments = member.shelf, task.item, task.number if self._part else None, part
        answer = self._connection.fetch(submit(member.address, operator.call, self._loaded[member], *arguments))
        task.size = len(task.item) + len(part or b"")
        self._sent[answer] = task, member
        self._queued[member] += 1

    def _collect(self) -> None:
        for answer, (task, member) in list(self._sent.items()):
            if member.present and not answer.done():
                continue
            del self._sent[answer]
            self._queued[member] -= 1
            lost = answer.cancel() or isinstance(answer.exception(), ConnectionError)
            if lost or (outcome := pickle.loads(answer.result())).lacks_part:
                self._try_again(task, member)
            else:
                task.outcome, task.item = outcome, b""

    def _try_again(self, task: _Task, member: Member) -> None:
        # If it is the scheduler that has gone, this says so.
        self._connection.workers()
        self._roster.drop(member)
        self._loaded.pop(member, None)
        task.losses += 1
        if task.losses == _MOST_LOSSES:
            raise WorkerError(
                f"{_MOST_LOSSES} workers died or paused on the same piece of the job, the last at {member.address}. "
                "They most likely lack memory: give each more, or start fewer."
            )
        self._unsent.appendleft(task)


def _tasks(items: Iterable[Any]) -> Iterator[_Task]:
    """A fault in reading the items waits its turn, so that the first fault is the one reported."""
    try:
        for number, item in enumerate(items):
            yield _Task(number, pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
    except Error as error:
        yield _Task(-1, b"", Outcome(error=error))

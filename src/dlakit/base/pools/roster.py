"""The workers that can be used: each is asked for its versions as it arrives, and forgotten as it leaves."""

import importlib.metadata
import operator
import pkgutil
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from dlakit.base.notices import notice
from dlakit.base.pools.connection import Connection
from dlakit.base.pools.pool import WorkerError

POLL_SECONDS = 0.25
_SILENT_SECONDS, _STRAGGLER_SECONDS = 2, 10


@dataclass(eq=False)
class Member:
    address: str
    threads: int
    versions: list[Future[str]]
    shelf: Any = None
    """Dask's future of it, once the versions are known to be right."""
    parts: set[int] = field(default_factory=set)
    present: bool = True


class Roster:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._members: dict[str, Member] = {}
        self._own_versions = importlib.metadata.version("dlakit"), sysconfig.get_python_version()
        self._listed = 0.0
        self._had_any = False
        # Parts are shared among those that are there at first, so it pays to wait for all that are on their way.
        self._wait(lambda: len(self.ready) >= max(connection.expected_workers, len(self._members)))

    @property
    def ready(self) -> list[Member]:
        return [member for member in self._members.values() if member.shelf is not None]

    def update(self) -> None:
        """Returns with at least one worker ready."""
        if time.monotonic() - self._listed > POLL_SECONDS or not self.ready:
            self._wait(lambda: bool(self.ready))

    def drop(self, member: Member) -> None:
        if member.present:
            member.present = False
            del self._members[member.address]
            for answer in member.versions:
                answer.cancel()
            if member.shelf is not None:
                member.shelf = None
                notice(f"the worker at {member.address} has died or paused, so its share of the work is done again.")

    def _wait(self, enough: Callable[[], bool]) -> None:
        start, told = time.monotonic(), self._connection.is_local
        while True:
            self._list()
            waited = time.monotonic() - start
            if enough() or (self.ready and waited > _STRAGGLER_SECONDS):
                break
            if waited > self._connection.patience:
                raise self._no_workers()
            if waited > _SILENT_SECONDS and not self._members and not told:
                notice(f"{self._connection.name} has no workers. Waiting up to {self._connection.patience:g} s.")
                told = True
            time.sleep(min(POLL_SECONDS, 0.01 + waited / 20))
        self._had_any = True

    def _list(self) -> None:
        connection = self._connection
        listed, self._listed = connection.workers(), time.monotonic()
        for member in [member for address, member in self._members.items() if address not in listed]:
            self.drop(member)
        for address in listed.keys() - self._members.keys():
            questions = (importlib.metadata.version, "dlakit"), (sysconfig.get_python_version,)
            answers = [connection.fetch(connection.submit(address, *question)) for question in questions]
            self._members[address] = Member(address, listed[address], answers)
        for member in list(self._members.values()):
            if member.shelf is None and all(answer.done() for answer in member.versions):
                self._admit(member)

    def _admit(self, member: Member) -> None:
        try:
            versions = tuple(answer.result() for answer in member.versions)
            found = "dlakit {} on Python {}".format(*versions)
        except importlib.metadata.PackageNotFoundError:
            versions, found = (), "no dlakit"
        except ConnectionError:
            self.drop(member)
            return
        if versions != self._own_versions:
            version, python = self._own_versions
            raise WorkerError(
                f"the worker at {member.address} has {found}, and this is dlakit {version} on Python {python}. "
                f"Install the same on every worker, and restart them: pip install 'dlakit[distributed]=={version}'"
            )
        shelf_class = self._connection.submit(member.address, pkgutil.resolve_name, "dlakit.base.pools.tasks:Shelf")
        member.shelf = self._connection.submit(member.address, operator.call, shelf_class)

    def _no_workers(self) -> WorkerError:
        name, seconds = self._connection.name, self._connection.patience
        if self._members:
            return WorkerError(f"no worker of {name} answered in {seconds:g} s. Check whether other jobs fill them.")
        if self._had_any:
            return WorkerError(
                f"every worker of {name} has died or paused, and none came back in {seconds:g} s. "
                "Check their logs, and that they have enough memory."
            )
        return WorkerError(f"{name} has had no workers for {seconds:g} s. Start some with: dask worker ADDRESS")

"""Progress bars: on standard error, on a terminal, and only when a command asks for them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_wanted = ContextVar("progress_wanted", default=False)


@contextmanager
def showing_progress(wanted: bool = True) -> Iterator[None]:
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not (_wanted.get() and sys.stderr.isatty()):
        return items
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track as bar

    return bar(items, escape(description), total=total, console=Console(stderr=True), transient=True)

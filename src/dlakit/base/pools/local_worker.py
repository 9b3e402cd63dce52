"""A local worker's process. It reads the scheduler's address from standard input, and ends when that closes."""

import asyncio
import os
import shutil
import sys
import threading

import dask
from distributed import Worker

from dlakit.base.pools.connection import LOOPBACK, own_cluster_settings


def _end_with_parent(folder: str) -> None:
    """A parent that is killed outright cannot tidy up."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _work(scheduler: str) -> None:
    async with Worker(scheduler, nthreads=1, memory_limit=0, **LOOPBACK) as worker:
        await worker.finished()


def _main(folder: str) -> None:
    scheduler = sys.stdin.readline().strip()
    watcher = threading.Thread(target=_end_with_parent, args=(folder,), daemon=True)
    watcher.start()
    if scheduler:
        with dask.config.set(own_cluster_settings(folder)):
            asyncio.run(_work(scheduler))
    # The scheduler may have gone because the parent has.
    watcher.join(1)


if __name__ == "__main__":
    _main(sys.argv[1])

"""Runs code with little memory to spare, so that a refusal is seen to come before the allocation."""

import resource
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def memory_cap(megabytes=256):
    """Lets this process's address space grow by that much, and no more."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def sparse_file(path, size, start=b""):
    """A file of any size that takes no room on the disk."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path

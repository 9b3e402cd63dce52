"""Running the user's Python layers from a command."""

from collections.abc import Iterator
from contextlib import contextmanager

from dlakit.base.errors import ModelError
from dlakit.compat._old_names import caffe_by_its_name
from dlakit.training.layers import USERS_FAULT


@contextmanager
def python_layers() -> Iterator[None]:
    """They can import caffe, and what they raise is reported as theirs and not as a bug in dlakit."""
    try:
        with caffe_by_its_name():
            yield
    except Exception as error:
        for note in getattr(error, "__notes__", ()):
            if note.startswith(USERS_FAULT):
                raise ModelError(f"{type(error).__name__}: {error}. {note} --debug shows the traceback.") from error
        raise

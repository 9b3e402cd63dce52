"""Shared code names dlakit's flags as the way out. An old tool's user needs that tool's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dlakit.base.errors import Error


@contextmanager
def own_flags(replacements: Mapping[str, str]) -> Iterator[None]:
    """Rewords the refusals that pass through. The keys are regular expressions."""
    try:
        yield
    except Error as error:
        message = str(error)
        for pattern, replacement in replacements.items():
            message = re.sub(pattern, replacement, message)
        error.args = (message,)
        raise

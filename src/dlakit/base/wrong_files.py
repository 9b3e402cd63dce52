"""Knows what a failed download or checkout leaves in place of a file."""

import re

from dlakit.base.errors import FileError

HEAD_SIZE = 4096
PICKLE = rb"\x80[\x02-\x05]"
_START = rb"(?:\xef\xbb\xbf)?\s*"
_STAND_INS = (
    (
        rb"version https://(git-lfs|hawser)\.",
        "is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch that.",
    ),
    (
        rb"<(?i:!doctype\s|html[\s>]|head[\s>]|body[\s>]|meta\s|title>|script[\s>]|\?xml\s|!--[\s\[])",
        "is an HTML page (or XML), not the file itself. Download it again, from the link to the raw file.",
    ),
)


def empty_file(name: object) -> FileError:
    return FileError(f"{name} is empty. Copy or download it again.")


def refuse_stand_in(head: bytes, name: object, *, may_be_empty: bool = False) -> None:
    """Refuses nothing at all, a Git LFS pointer or a web page, given a file's first bytes."""
    if not head and not may_be_empty:
        raise empty_file(name)
    for pattern, verdict in _STAND_INS:
        if re.match(_START + pattern, head[:HEAD_SIZE]):
            raise FileError(f"{name} {verdict}")

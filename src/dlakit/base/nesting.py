"""Refuses text whose brackets nest so deeply that a recursive parser would run out of stack."""

import re

from dlakit.base.limits import NESTING

# A string need not be closed, so no quote is scanned from twice.
STRING_OR_COMMENT = r"""#.*|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?"""
_TOKEN = re.compile(STRING_OR_COMMENT + r"|[\[{<>}\]]")
_STEPS = dict.fromkeys("[{<", 1) | dict.fromkeys(">}]", -1)


def check_nesting(text: str, name: object) -> None:
    """For JSON and for protobuf's text format."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth = max(depth + _STEPS.get(token[0], 0), 0)
        if depth > NESTING.most:
            line = text.count("\n", 0, token.start()) + 1
            raise NESTING.refusal(f"{name} nests too deeply on line {line}")

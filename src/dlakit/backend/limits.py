"""A limit of a target: one object gives the check, the message and the row in the docs."""

from dataclasses import dataclass

from dlakit.base.errors import UnsupportedError


class Refusal(UnsupportedError):
    """Why a layer cannot run on the accelerator. `tensor` names the node at fault, if it is not the one at hand."""

    def __init__(self, reason: str, tensor: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.tensor = tensor


@dataclass(frozen=True)
class Limit:
    applies_to: str
    rule: str
    most: int | None = None
    """The largest value allowed, for a limit on a number. It takes the place of {most} in the rule."""

    @property
    def text(self) -> str:
        return self.rule.format(most=self.most)

    def refusal(self, found: str) -> Refusal:
        return Refusal(f"{found}, and {self.text}")

    def require(self, holds: object, found: str) -> None:
        if not holds:
            raise self.refusal(found)

    def check(self, value: int, what: str) -> None:
        self.require(self.most is not None and value <= self.most, f"its {what} is {value}")

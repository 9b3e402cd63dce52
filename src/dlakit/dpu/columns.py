"""Every instruction of one format at once, so that checking and lowering cost no Python for each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dlakit.base.arrays import Array
from dlakit.base.errors import HardwareError
from dlakit.base.limits import InputLimit
from dlakit.dpu.architecture import Architecture
from dlakit.dpu.code import Code
from dlakit.native.dpu_operations import BANK_DEPTH, blank_operations, view_as


class Columns(dict[str, Array]):
    """A column for each field, with a row for each instruction."""

    def __init__(self, code: Code, name: str, architecture: Architecture) -> None:
        super().__init__(code.fields(name))
        self.code, self.architecture, self.geometry = code, architecture, architecture.geometry
        self.indices = code.indices(name)

    def column(self, value: ArrayLike) -> Array:
        return np.broadcast_to(value, self.indices.shape)

    def assume(self, **values: int) -> None:
        """Give a value to the fields that this encoding lacks."""
        for name, value in values.items():
            self.setdefault(name, self.column(value))

    def settings(self, name: str, operand: int | None = None, needed: ArrayLike = True) -> dict[str, Array]:
        """The fields of the last instruction of format `name` before each row, for one operand if that is given."""
        indices, fields = self.code.indices(name), self.code.fields(name)
        chosen = np.arange(len(indices)) if operand is None else np.flatnonzero(fields["operand"] == operand)
        rows = np.searchsorted(indices[chosen], self.indices) - 1
        which = "" if operand is None else f" for its operand {operand}"
        self.require((rows >= 0) | ~self.column(needed), f"has no {name} before it{which}")
        return {label: np.append(values[chosen], 0)[rows] * self.column(needed) for label, values in fields.items()}

    def require(self, holds: ArrayLike, fault: str, value: ArrayLike = 0) -> None:
        """Refuse the first row of which this is not true. `{}` in `fault` stands for its `value`."""
        if not (passed := self.column(holds)).all():
            row = int(passed.argmin())
            raise HardwareError(
                f"{self.code.place(int(self.indices[row]))} {fault.format(int(self.column(value)[row]))}. "
                f"The code is damaged, or was compiled for another architecture than {self.architecture.name}."
            )

    def at_most(self, field: str, most: int) -> None:
        self.require(self[field] <= most, f"has {field} {{}}, and the most is {most}", self[field])

    def within(self, limit: InputLimit, amounts: Array) -> None:
        row = int(amounts.argmax())
        limit.check(int(amounts[row]), self.code.place(int(self.indices[row])), HardwareError)

    def one_of(self, field: str, *known: int) -> None:
        self.require(np.isin(self[field], known), f"has the unknown {field} {{}}", self[field])

    def needs(self, feature: str, where: Array) -> None:
        if not self.architecture.feature(feature):
            self.require(~where, f"uses {feature.replace('_', ' ')}, which this DPU was built without")

    def in_image_bank(self, field: str, banks: Array | None = None) -> None:
        banks, last = self[field] if banks is None else banks, self.geometry.weight_bank - 1
        self.require(banks <= last, f"has {field} {{}}, and the image banks are 0 to {last}", banks)

    def fits_bank(self, what: str, words: ArrayLike) -> None:
        words = self.column(words)
        self.require(words <= BANK_DEPTH, f"takes {{}} words of a bank for {what}, and a bank has {BANK_DEPTH}", words)

    def check_addresses(self, fields: Mapping[str, Array]) -> None:
        for name, values in fields.items():
            if name.startswith("bank_addr"):
                self.require(values < BANK_DEPTH, f"has {name} {{}}, and a bank ends at {BANK_DEPTH - 1}", values)

    def operations(self, record: np.dtype[Any], **values: ArrayLike) -> Array:
        """Records whose fields come from `values`, or else from the columns of the same name, or else are 0."""
        operations = blank_operations(len(self.indices))
        records = view_as(operations, record)
        for name in record.names or ():
            records[name] = values.get(name, self.get(name, 0))
        return operations

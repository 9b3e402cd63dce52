"""Runs the operators that lie between and after a DPU's subgraphs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dlakit.base.arrays import Array, shape_text
from dlakit.base.errors import DataError, Error, ModelError, OptionError, UnsupportedError, check_choice
from dlakit.dpu.fixed_point import HALF_UP, ROUNDINGS, real, store
from dlakit.dpu.host_functions import FUNCTIONS
from dlakit.dpu.network import HostOperator

CustomOps = Mapping[str, Callable[..., Any]]


def is_custom(operator: HostOperator) -> bool:
    return operator.kind not in FUNCTIONS


class Host:
    """`custom_ops` are found by an operator's name or else its type, and come before our own functions."""

    def __init__(self, operators: Sequence[HostOperator], custom_ops: CustomOps | None, file: str) -> None:
        custom_ops = {} if custom_ops is None else custom_ops
        if not isinstance(custom_ops, Mapping) or not all(map(callable, custom_ops.values())):
            raise OptionError(f"custom_ops must be a dict of functions by operator name, not {custom_ops!r}.")
        self._custom, self._file = dict(custom_ops), file
        self._missing = [operator for operator in operators if is_custom(operator) and not self._supplied(operator)]

    def check_complete(self) -> None:
        for operator in self._missing:
            inputs = ", ".join(shape_text(value.shape) for value in operator.inputs)
            raise UnsupportedError(
                f"{self._file}: the CPU operator {operator} is a custom one, which the file does not define. "
                f"In Python, pass custom_ops={{{operator.kind!r}: function}} to load_program. The function is "
                f"given float arrays ({inputs}) and returns one ({shape_text(operator.output.shape)})."
            )

    def run(self, operator: HostOperator, stored: Sequence[Array]) -> Array:
        """From stored values to stored values."""
        inputs = [real(array, value) for array, value in zip(stored, operator.inputs, strict=True)]
        rounding = operator.attributes.get("round_mode", HALF_UP)
        check_choice(f"round_mode for {operator} in {self._file}", rounding, ROUNDINGS)
        if function := self._supplied(operator):
            result = _call_supplied(function, operator, inputs)
        else:
            try:
                result = FUNCTIONS[operator.kind](operator, *inputs).reshape(operator.output.shape)
                if result.dtype.kind not in "biuf":
                    raise TypeError("its result would not be numbers")
            # Attributes may be absent, or of any type and value.
            except (Error, LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
                raise ModelError(
                    f"{self._file}: the CPU operator {operator} cannot be run as the file describes it ({error!r}). "
                    "Supply it as a function, in custom_ops."
                ) from error
        if operator.output.dtype.kind != "f" and np.isnan(result).any():
            raise DataError(
                f"{self._file}: {operator} has to quantise a value that is not a number. Check the operators before it."
            )
        return store(result, operator.output, rounding)

    def _supplied(self, operator: HostOperator) -> Callable[..., Any] | None:
        return self._custom.get(operator.name) or self._custom.get(operator.kind)


def _call_supplied(function: Callable[..., Any], operator: HostOperator, inputs: list[Array]) -> Array:
    """A keyword-only parameter is given the operator's attribute of that name."""
    attributes = {}
    try:
        signature = inspect.signature(function)
    except ValueError:
        pass  # a built-in function, which takes no attributes
    else:
        named = [name for name, entry in signature.parameters.items() if entry.kind is entry.KEYWORD_ONLY]
        attributes = {name: operator.attributes[name] for name in named if name in operator.attributes}
        try:
            signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise OptionError(
                f"the function for {operator} does not suit it: {error}. It is given {len(inputs)} array(s), and "
                f"may name these attributes as keyword-only parameters: {', '.join(sorted(operator.attributes))}."
            ) from None
    # Copies, because other operators may read the same tensors.
    result = np.asarray(function(*(array.copy() for array in inputs), **attributes))
    if result.dtype.kind not in "biuf" or result.shape != operator.output.shape:
        found = shape_text(result.shape) if result.dtype.kind in "biuf" else "no array of numbers"
        raise DataError(
            f"the function for {operator} returned {found}. It must return {shape_text(operator.output.shape)}."
        )
    return result if result.dtype == np.float32 else result.astype(np.float64)

"""The operators that ONNX and the graph share, under their two names. The reader and the writer both use them."""

from typing import Literal

# Each with the name in `ops.Function`, and its attributes with their defaults, in the order of its arguments.
FUNCTIONS: dict[str, tuple[str, dict[str, float]]] = {
    **{
        name: (name.lower(), {})
        for name in (
            "Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Mish", "Neg", "Reciprocal", "Round", "Sigmoid",
            "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Tanh",
        )
    },
    "Celu": ("celu", {"alpha": 1.0}),
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish", {}),
    "Selu": ("selu", {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
    "Swish": ("silu", {"alpha": 1.0}),
    "ThresholdedRelu": ("thresholded_relu", {"alpha": 1.0}),
}  # fmt: skip

ELEMENTWISE: dict[str, Literal["add", "sub", "mul", "div", "max", "min", "pow"]] = {
    "Add": "add", "Div": "div", "Max": "max", "Min": "min", "Mul": "mul", "Pow": "pow", "Sub": "sub",
}  # fmt: skip

COMPARISONS: dict[str, Literal["equal", "greater", "greater_equal", "less", "less_equal"]] = {
    "Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal", "Less": "less",
    "LessOrEqual": "less_equal",
}  # fmt: skip

REDUCTIONS: dict[str, Literal["mean", "sum", "max", "min"]] = {
    "ReduceMax": "max", "ReduceMean": "mean", "ReduceMin": "min", "ReduceSum": "sum",
}  # fmt: skip

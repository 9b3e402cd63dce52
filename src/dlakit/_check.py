"""What runs where, why and how fast, from the model alone."""

from typing import Any

from dlakit._model import Model
from dlakit.backend.findings import Report
from dlakit.base.errors import OptionError, check_choice
from dlakit.base.files import PathLike
from dlakit.jetson.platform import CHIPS, Platform, choose_platform


def check(
    model: Model,
    *,
    target: PathLike,
    precision: str | None = None,
    tensorrt: str | None = None,
    input_format: str | None = None,
    sram_size: int | None = None,
    clock_mhz: float | None = None,
    memory_latency: int | None = None,
    memory_bandwidth: float | None = None,
) -> Report:
    """Place each layer on an NVDLA configuration, or predict its place on the DLA of `xavier` or `orin`.

    It needs neither weights nor calibration. `precision` defaults to int8 on NVDLA, and to fp16 on Jetson. `tensorrt`
    is for Jetson alone, and the options after it for NVDLA: two of `compile`'s, and the cycle model's (cycles, GB/s).
    """
    if not isinstance(model, Model):
        raise OptionError(f"the model is a {type(model).__name__}. Pass what dlakit.load_model returns.")
    building = _given(input_format=input_format, sram_size=sram_size)
    timing = _given(clock_mhz=clock_mhz, memory_latency=memory_latency, memory_bandwidth=memory_bandwidth)
    if platform := jetson_platform(model, target, tensorrt, precision):
        from dlakit.jetson.prediction import predict, report

        if names := [name.removesuffix("_mhz").replace("_", "-") for name in (*building, *timing)]:
            raise OptionError(f"--{names[0]} is for NVDLA targets, and the target is {target}. Leave it out.")
        graph = model._written.graph
        return report(graph, platform, predict(graph, platform), free_batch=model._written.batch is None)

    from dlakit.nvdla.compiler.explanation import explain
    from dlakit.nvdla.compiler.target import Target
    from dlakit.nvdla.hardware.configs import CONFIGS, SpecName, resolve_target
    from dlakit.nvdla.timing import System

    if isinstance(target, str) and not isinstance(target, SpecName) and not target.lower().endswith(".spec"):
        check_choice("target (a name, or a .spec file)", target, (*CONFIGS, *CHIPS))
    if tensorrt is not None:
        raise OptionError(f"--tensorrt is for {' and '.join(CHIPS)}, and the target is {target}. Leave it out.")
    return explain(model._graph, Target(resolve_target(target), precision or "int8", **building), System(**timing))


def jetson_platform(model: Model, target: PathLike, tensorrt: str | None, precision: str | None) -> Platform | None:
    if not isinstance(target, str) or target.lower() not in CHIPS:
        return None
    return choose_platform(target.lower(), tensorrt, precision, model._written.batch or 1)


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

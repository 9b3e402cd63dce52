import dataclasses
from typing import Annotated

import typer

from dlakit.cli import options
from dlakit.cli.options import PreprocessingFlags, text_option, with_preprocessing_flags
from dlakit.cli.output import print_json
from dlakit.cli.programs import open_network
from dlakit.report.accuracy import measure_accuracy


@with_preprocessing_flags
def command(
    program: options.NetworkPath,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A folder of images, LMDB, IDX, .npy or .npz[:key].")],
    *,
    labels: Annotated[
        str | None, text_option("--labels", "FILE", "IDX, an array or a `file label` list. [default: sub-folders]")
    ] = None,
    weights: options.Weights = None,
    input_shape: options.InputShapes = None,
    target: options.Target = None,
    calibration_table: options.CalibrationTable = None,
    flags: PreprocessingFlags,
    threads: options.Threads = None,
    device: options.DeviceName = "cpu",
    as_json: options.Json = False,
) -> None:
    """Measure accuracy over a labelled data set."""
    network, feed = open_network(program, weights, input_shape, target, calibration_table, threads, flags, device)
    accuracy = measure_accuracy(network, feed.open([data], labels))
    if as_json:
        print_json(dataclasses.asdict(accuracy))
        return
    for name, fraction in (("top-1", accuracy.top1), ("top-5", accuracy.top5)):
        print(f"{name} {fraction:7.2%}  ({round(fraction * accuracy.count):,} of {accuracy.count:,})")

"""Top-1 and top-5 accuracy over a labelled data set."""

import math
from dataclasses import dataclass

import numpy as np

from dlakit.base.arrays import Array, shape_text
from dlakit.base.errors import DataError
from dlakit.base.notices import notice
from dlakit.base.progress import track
from dlakit.data.datasets import DataSet
from dlakit.report.networks import Network, Results, is_class_vector, top_classes


@dataclass(frozen=True)
class Accuracy:
    count: int
    top1: float
    top5: float


def measure_accuracy(network: Network, data: DataSet) -> Accuracy:
    if data.labels is None:
        raise DataError(
            "the data has no labels. Pass --labels with an IDX file, an array or a `file label` list, "
            "or sort the images into a sub-folder for each class."
        )
    best: list[Array] = []
    for batch in track(data.batches(), "Evaluating", math.ceil(len(data) / data.batch_rows)):
        results = network.run(batch)
        if not best:
            _check_classes(data, results)
        best.append(top_classes(results.ranking, 5).copy())
    hits = np.concatenate(best) == data.labels[:, None]
    return Accuracy(len(data), float(hits[:, 0].mean()), float(hits.any(axis=1).mean()))


def _check_classes(data: DataSet, results: Results) -> None:
    assert data.labels is not None
    name, output = next(iter(results.outputs.items()))
    if not is_class_vector(output.shape):
        raise DataError(
            f"eval ranks the classes in the first output, and {name!r} is {shape_text(output.shape[1:])}, not one "
            "score for each class. To judge such a network, use dlakit compare, or dlakit run -o."
        )
    classes = results.ranking.values.shape[1]
    row = int(data.labels.argmax())
    if data.labels[row] >= classes:
        raise DataError(
            f"{data.name(row)} has the label {data.labels[row]}, and the network has {classes} classes, "
            f"0 to {classes - 1}. Give the labels that belong to this network, counted from 0."
        )
    if data.class_folders not in (None, classes):
        notice(
            f"the network has {classes} classes, and the data {data.class_folders} sub-folder(s), which were numbered "
            "from 0 in sorted order. If those are not their classes, name them by number or pass --labels."
        )

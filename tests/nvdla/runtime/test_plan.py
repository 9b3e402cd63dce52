"""Stages hold their own layers, also where NVIDIA's compiler lets independent chains run together."""

import pytest

import dlakit
from dlakit.nvdla.export.sequence import Recorder
from dlakit.nvdla.loadable.reader import AcceleratorTask


@pytest.mark.parametrize("name", ["layers_full_fp16/deconv", "layers_full_fp16/group2", "resnet18_cifar10_full_fp16"])
def test_each_stage_writes_the_result_of_its_chain(data, name):
    plan = dlakit.load_program(data / "nvdla/loadables" / name / "model.nvdla", target="nv_full")._plan
    recorder, results = Recorder(plan.config, lambda _: 0), []
    for task in plan.loadable.tasks:
        if isinstance(task, AcceleratorTask):
            results += [task.operations[chain[-1]].dst for chain in recorder.run(task)]
    stages = [stage for stage in plan.stages if isinstance(stage, tuple)]
    assert [len(stage) for stage in stages] == [1] * len(results)
    for (layer,), result in zip(stages, results, strict=True):
        entry = plan.loadable.addresses[result.address]
        assert layer.writes[0].address == plan.placed[entry.memory].address + entry.offset + result.offset

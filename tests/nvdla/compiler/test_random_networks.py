import pytest

from dlakit.nvdla.hardware.configs import CONFIGS
from support.random_networks import RandomNetwork

TARGETS = [*((name, "int8") for name in CONFIGS), ("nv_small", "int8"), ("nv_full", "fp16"), ("nv_full", "fp16")]
TOLERANCES = {"int8": 0.1, "fp16": 0.01}


@pytest.mark.parametrize("seed", range(300))
def test_a_random_network_passes_the_strict_simulator_and_stays_close_to_onnxruntime(tmp_path, seed):
    network = RandomNetwork(seed)
    target, precision = network.pick(*TARGETS)
    is_picture = network.shapes[network.inputs[0]][1] in (1, 3, 4)
    input_format = network.pick("feature", "image") if is_picture else "feature"
    _, errors = network.compiled(
        tmp_path, *network.outputs, target=target, precision=precision, input_format=input_format
    )
    assert max(errors) < TOLERANCES[precision]

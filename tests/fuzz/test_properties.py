"""Every fuzz target, briefly and from a fixed seed, with no need for atheris."""

import random

import pytest

from fuzz.rig import all_targets, cpu_time_limit

TARGETS = all_targets()


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_input_gives_a_result_or_a_refusal_that_names_the_file(name, tmp_path):
    target, rng = TARGETS[name], random.Random(name)
    seeds = target.seeds(tmp_path)
    for _ in range(target.quick_runs):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            data = target.mutate(data, rng)
        # After a failure, this is the input to give to `make fuzz ARGS="NAME --replay FILE"`.
        (tmp_path / "last-input").write_bytes(data)
        with cpu_time_limit():
            target.exercise(data, tmp_path)

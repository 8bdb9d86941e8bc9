"""A job that is exported and imported again is the same job, with the same estimate."""

import pytest
from frameworks.random_jobs import MODELS, facts, random_job

import pipesim

FILES = {"megatron": "arguments.sh", "torchtitan": "job.toml"}
CASES = [
    pytest.param(framework, seed, marks=[pytest.mark.slow] * (seed >= len(models)))
    for framework, models in MODELS.items()
    for seed in range(6 * len(models))
]


@pytest.mark.parametrize(("framework", "seed"), CASES)
def test_a_random_job_comes_back_whole(tmp_path, framework, seed):
    scenario, path = random_job(seed, framework), tmp_path / FILES[framework]
    devices = pipesim.export(scenario, framework, path).settings["world_size"]
    imported = pipesim.import_job([path], devices=devices, device="b200")
    assert facts(imported.scenario) == facts(scenario)
    assert not imported.left_out

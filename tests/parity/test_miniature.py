"""Models too big to run."""

import subprocess
import sys

import numpy as np
import pytest
from parity_kit import huge
from safetensors.numpy import save_file
from scenario_kit import tiny_lm

import pipesim
from pipesim.numerics.device import sharded_graph
from pipesim.parity.simulated import footprint, miniature
from pipesim.search.prepare import prepare


@pytest.mark.parametrize(
    "keys",
    [
        {"pipeline": {"schedule": "auto", "split": "balanced", "max_in_flight": 3}},
        {"pipeline": {"split": [10, 14, 0], "placement": [0, 1, 0]}, "parallel__tensor": 8},
        {"model__transformer__distinct_blocks": 3, "model__frozen": ["block.1"]},
        {"model__transformer__extra_heads": 1, "pipeline__schedule": "dualpipe"},
    ],
)
def test_it_keeps_the_program_and_the_ties(keys):
    setup = prepare(pipesim.load(huge(**keys)))
    small = miniature.runnable(setup)
    assert small.graph.parameters < 100_000
    assert small.program is setup.program
    assert small.partition.placement == setup.partition.placement
    ties, small_ties = (
        {tie.weight: tie.devices for tie in each.partition.ties if len(tie.devices) > 1}
        for each in (setup, small)
    )
    assert small_ties.items() <= ties.items()
    assert all(len(setup.graph.users[name]) == 1 for name in ties.keys() - small_ties.keys())
    result = pipesim.verify(setup.scenario.updated(training={"steps": 1}))
    assert (result.verdict, result.miniature) == ("pass", True)
    assert result.scenario.model.transformer.hidden == 8192
    assert small.job.parallel.tensor == min(2, setup.job.parallel.tensor)
    assert ("2 tensor ranks for 8" in result.notes[0]) == ("parallel__tensor" in keys)


def test_it_keeps_copies_of_key_heads_and_real_tokens_on_both_ranks():
    setup = prepare(pipesim.load(huge(parallel={"tensor": 16, "sequence": True})))
    small = miniature.runnable(setup)
    sizes, local = small.graph.transformer, sharded_graph(small).local
    assert sizes.kv_heads < small.job.parallel.tensor
    assert 1 < sizes.vocab / local.weights["embed.weight"].spec.shape[0] < 2


def test_a_padding_token_beyond_its_vocabulary_does_not_stop_it():
    assert pipesim.verify(huge(model__transformer__padding_index=31_999)).verdict == "pass"


def test_a_fault_shows_in_it():
    result = pipesim.verify(huge(runtime__framework="pytorch"))
    assert (result.miniature, result.cause) == (True, "tie-gradient-not-reduced")


def test_explicit_layers_shrink_too():
    wide = {
        "model.layers.0.vocab": 10**6,
        "model.layers.0.width": 10**5,
        "model.layers.1.width": 10**5,
    }
    result = pipesim.verify(pipesim.load("weight_sharing", wide))
    assert (result.verdict, result.miniature) == ("pass", True)


def test_weights_from_a_file_are_never_shrunk(tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "available_bytes", lambda: 2**34)
    save_file({}, tmp_path / "weights.safetensors")
    with pytest.raises(pipesim.ScenarioError, match=r"model\.weights: random"):
        pipesim.verify(huge(model__weights=str(tmp_path / "weights.safetensors")))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
@pytest.mark.parametrize("name", ["gpt3_175b", "gpt2_pretrained"])
def test_it_keeps_within_two_gigabytes(name):
    sizes = "{transformer: {family: gpt2, layers: 12, hidden: 768, heads: 12}}"
    options = f"--set 'model={sizes}'" if name == "gpt2_pretrained" else ""
    limited = f"ulimit -v 2000000; OPENBLAS_NUM_THREADS=1 {sys.executable} -m pipesim"
    command = f"{limited} verify {name} {options} --json"
    done = subprocess.run(command, shell=True, capture_output=True, text=True, check=True)
    assert '"miniature": true' in done.stdout


def test_it_keeps_the_padding_of_the_users_data(tmp_path):
    tokens = np.ones((8, 4096), int)
    target = np.where(np.arange(4096) < 500 * np.arange(1, 9)[:, None], tokens, -100)
    np.savez(tmp_path / "data.npz", tokens=tokens, target=target)
    keys = {"batch__data": tmp_path / "data.npz", "parallel__data": 1}
    result = pipesim.verify(huge(runtime__framework="megatron", **keys))
    assert (result.miniature, result.cause) == (True, "mean-of-means")


def test_a_small_model_on_very_many_replicas_is_shrunk():
    result = pipesim.verify(tiny_lm(parallel__data=4096))
    assert (result.verdict, result.miniature) == ("pass", True)

"""The script for a traced model, on real ranks of torch.distributed.pipelining."""

import pickle

import numpy as np
import pytest
from real_frameworks.ranks import on_ranks

import pipesim

pytestmark = pytest.mark.torch


def tangled(kit):
    sections = {
        "parallel": {"pipeline": 2, "data": 2, "zero": 3},
        "pipeline": {"schedule": "zb-h1"},
    }
    return kit.Tangled(), kit.TOKENS, kit.token_rows("tokens", "target", rows=48), sections


def own_loss(kit):
    data, training = kit.token_rows("tokens", "labels"), {"optimizer": "sgd", "lr": 0.1, "steps": 3}
    sections = {"training": training | {"recompute": "selective"}}
    return kit.OwnLoss(), dict.fromkeys(data, kit.TOKENS["tokens"]), data, sections


def awkward(kit):
    x = np.random.default_rng(0).standard_normal((24, 16), np.float32)
    return kit.Awkward(), kit.FEATURES, {"x": x, "target": np.arange(24) % 3}, {}


def t5(kit):
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=23, dropout_rate=0, use_cache=False, **sizes)
    data = kit.token_rows("input_ids", "decoder_input_ids", "target")
    inputs = dict.fromkeys(["input_ids", "decoder_input_ids"], kit.TOKENS["tokens"])
    return (
        transformers.T5ForConditionalGeneration(config),
        inputs,
        data,
        {"parallel": {"pipeline": 4}},
    )


@pytest.mark.parametrize("case", [tangled, own_loss, awkward, t5])
def test_the_script_trains_as_verified(kit, tmp_path, case):
    module, inputs, data, sections = case(kit)
    scenario = kit.scenario(module, inputs, batch=kit.saved(tmp_path, data), **sections)
    export, parity = pipesim.export(scenario, "torch"), pipesim.verify(scenario)
    assert parity.verdict == "pass"
    ranks, arguments = export.settings["world_size"], (export.text, Copied(module), data)
    held = on_ranks("traced_modules:train_exported", ranks, tmp_path, *arguments)
    trained = {name: each for own in held for name, each in own.items()}
    assert trained.keys() >= {name for name in parity.weights if "unused" not in name}
    for name in trained.keys() & parity.weights.keys():
        np.testing.assert_allclose(trained[name], parity.weights[name], 1e-4, 1e-5, err_msg=name)
    if case is awkward:
        assert trained["calls"] >= 12


class Copied:
    """Or the ranks would share the module's memory."""

    def __init__(self, module):
        self.pickled = pickle.dumps(module)

    def __reduce__(self):
        return pickle.loads, (self.pickled,)

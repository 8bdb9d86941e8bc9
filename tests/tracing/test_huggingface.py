"""Architectures that have no family, from their default configs."""

import numpy as np
import pytest

import pipesim
from pipesim import ScenarioError
from pipesim.parity.simulated.verification import verify

pytestmark = pytest.mark.torch


def scenario(config, seq=32, **sections):
    return {
        "model": {"huggingface": config, "trace": True},
        "batch": {"micro_batch_size": 1, "batches_per_step": 2, "seq": seq},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "sgd", "steps": 1},
    } | sections


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        *((name, "CausalLM") for name in ("opt", "bloom", "gpt_neo", "mamba", "olmoe")),
        ("t5", "Seq2SeqLM"),
        ("albert", "MaskedLM"),
        ("vit", "ImageClassification"),
    ],
)
def test_default_configs_have_their_parameters_and_pass_as_miniatures(kit, model_type, head):
    import transformers

    estimate = pipesim.estimate(scenario({"model_type": model_type}))
    with kit.torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type)
        own = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    assert estimate.parameters == sum(each.numel() for each in own.parameters())
    assert any("upper bound" in each for each in estimate.warnings) == (model_type == "mamba")
    parity = verify(estimate.setup, shrink=True)
    assert (parity.verdict, parity.miniature) == ("pass", True), parity.message


@pytest.mark.parametrize("architecture", ["WhisperForConditionalGeneration", "ResNetModel"])
def test_speech_and_convolutions_in_inference(architecture):
    model_type = architecture.lower().removesuffix("model").partition("for")[0]
    job = scenario({"model_type": model_type, "architectures": [architecture]}, 8)
    del job["training"]
    assert verify(pipesim.estimate(job).setup, shrink=True).verdict == "pass"


def test_a_70b_model_has_its_parameters_and_sends_one_tensor():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    job = scenario({"model_type": "llama"} | sizes, 4096, parallel={"pipeline": 8})
    estimate = pipesim.estimate(job)
    assert estimate.parameters == 70_553_706_496
    assert [len(edge.tensors) for edge in estimate.setup.partition.edges] == [1] * 7


def test_an_unknown_type_is_refused_with_the_nearest():
    with pytest.raises(ScenarioError, match="Did you mean 'bloom'"):
        pipesim.estimate(scenario({"model_type": "blooom"}))


@pytest.mark.hub
def test_pretrained_t5_trains_as_in_transformers_and_its_tie_is_named(kit, tmp_path):
    """In fp64, since one ReLU's input in the third step is zero within fp32's rounding."""
    import transformers

    name, data = "google-t5/t5-small", kit.token_rows("input_ids", "decoder_input_ids", "target")
    job = scenario(name, training={"optimizer": "sgd", "lr": 0.01, "steps": 3})
    job["model"] = {"huggingface": name, "weights": "pretrained", "dropout": 0, "dtype": "fp64"}
    job["batch"] = kit.saved(tmp_path, data) | {"seq": 6, "micro_batch_size": 1}
    job["parallel"] = {"pipeline": 3}
    outcome = pipesim.run(job)
    (tie,) = outcome.estimate.ties
    assert (tie.weight, list(tie.devices)) == ("shared.weight", [0, 1, 2])
    assert outcome.parity.verdict == "pass", outcome.parity.message
    own = transformers.T5ForConditionalGeneration.from_pretrained(name).double()
    losses, weights = kit.train(own, data, 3, 4, 0.01, lambda result: result.logits)
    np.testing.assert_allclose(outcome.parity.losses, losses, rtol=1e-4)
    for each, wanted in weights.items():
        np.testing.assert_allclose(outcome.parity.weights[each], wanted, 1e-4, 1e-5, err_msg=each)
    unsummed = pipesim.load(job, {"runtime.tie_gradient": "none", "training.steps": 1})
    assert pipesim.verify(unsummed).cause == "tie-gradient-not-reduced"

"""Greedy tokens over three stages, against transformers' `generate`."""

import numpy as np
import pytest
from family_kit import DECODERS, VOCAB
from real_torch.test_families import random_model

import pipesim
from pipesim.parity.generation import trial
from pipesim.serving.scheduler import BlockPool

pytestmark = pytest.mark.torch
OUTPUT_TOKENS = 12
TEXTS = [
    "The pipeline has three stages, and each of them holds a third of the layers of",
    "Once upon a time, in a village at the foot of a very high mountain, there",
    "To make a good loaf of bread you need flour, water, salt, yeast and",
]


def check(source, model, prompts, folder, **degrees):
    import torch
    from transformers import GenerationConfig

    model.generation_config = GenerationConfig(max_new_tokens=OUTPUT_TOKENS, do_sample=False)
    ids = torch.from_numpy(prompts)
    wanted = model.generate(ids, attention_mask=torch.ones_like(ids))[:, prompts.shape[1] :]
    np.save(folder / "prompts.npy", prompts)
    result = pipesim.verify(
        {
            "model": {"huggingface": str(source), "weights": "pretrained"},
            "batch": {"data": folder / "prompts.npy"},
            "serving": {"output_tokens": OUTPUT_TOKENS, "max_batch_tokens": 8},
            "hardware": {"device": "h100-sxm"},
            "parallel": {"pipeline": 3, **degrees},
        }
    )
    assert result.verdict == "pass", (result.message, result.evidence)
    np.testing.assert_array_equal(result.outputs["tokens"], wanted.numpy())
    return result


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained(name, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts = np.array([ids[:14] for ids in AutoTokenizer.from_pretrained(name)(TEXTS).input_ids])
    check(name, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompts, tmp_path)


@pytest.mark.parametrize("family", DECODERS)
def test_random_weights_under_preemption(family, tmp_path, monkeypatch):
    model = random_model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 3})
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(trial, "_own_pool", lambda _: BlockPool(blocks=14, block_tokens=4))
    prompts = np.random.default_rng(0).integers(VOCAB, size=(5, 11))
    for tensor in (1, 2):
        result = check(tmp_path, model, prompts, tmp_path, tensor=tensor)
        assert set(result.unexercised) <= {"tie-init-differs"}

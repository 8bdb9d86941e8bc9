"""The BERT family, against transformers."""

import numpy as np
import pytest
from gradient_check import check_gradients
from scenario_kit import tiny_lm

import pipesim
from pipesim.model.families import FAMILIES
from pipesim.ops.embeddings import TokenType

HUB_ID = "google-bert/bert-base-uncased"


def test_the_segment_embeddings_gradient():
    check_gradients(TokenType(), (2, 3, 4), (2, 4))


def test_bert_base_has_its_published_size():
    sizes = {"family": "bert", "layers": 12, "hidden": 768, "heads": 12, "positions": 512}
    estimate = pipesim.estimate(tiny_lm(model__transformer=sizes, parallel__tensor=2))
    assert estimate.parameters == 109_514_298
    assert [(tie.weight, tie.uses) for tie in estimate.ties] == [("embed.weight", 2)]


@pytest.mark.hub
@pytest.mark.torch
def test_it_trains_as_in_transformers(tmp_path):
    import torch
    from transformers import AutoModelForMaskedLM

    generator, lr = np.random.default_rng(0), 1e-3
    words = generator.integers(1000, 20000, size=(2, 16))
    is_masked = generator.random(words.shape) < 0.4
    tokens, target = np.where(is_masked, 103, words), np.where(is_masked, words, -100)
    np.savez(tmp_path / "data.npz", tokens=tokens, target=target)
    scenario = tiny_lm(
        model={"huggingface": HUB_ID, "weights": "pretrained", "dropout": 0},
        batch={"batches_per_step": 2, "seq": 16, "data": tmp_path / "data.npz"},
        training={"optimizer": "sgd", "lr": lr, "steps": 2},
    )
    result = pipesim.run(scenario)
    assert (result.parity.verdict, result.parity.miniature) == ("pass", False)

    model = AutoModelForMaskedLM.from_pretrained(HUB_ID).eval()
    assert result.estimate.parameters == model.num_parameters()
    before = {name: value.clone().numpy() for name, value in model.state_dict().items()}
    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(torch.from_numpy(tokens), labels=torch.from_numpy(target)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert result.parity.losses == pytest.approx(losses, rel=1e-4)
    after = model.state_dict()
    for name in ("embed.weight", "embed.types.weight", "block.5.ffn.up.weight", "head.bias"):
        (key,) = (key for key in after if key.endswith(FAMILIES["bert"].parameter_name(name)))
        change = after[key].numpy() - before[key]
        gap = result.parity.weights[name] - after[key].numpy()
        assert np.linalg.norm(gap) < 0.01 * np.linalg.norm(change), name

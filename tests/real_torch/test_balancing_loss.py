"""The balancing loss of one micro-batch, and its gradient, against transformers'."""

import numpy as np
import pytest

import pipesim

pytestmark = pytest.mark.torch

SIZES = {"num_hidden_layers": 3, "hidden_size": 16, "intermediate_size": 8, "vocab_size": 31}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"num_experts_per_tok": 2, "initializer_range": 0.3}
SIZES |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [1]},
    "gpt_oss": {"num_local_experts": 4},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_give_transformers_losses(tmp_path, family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.save_pretrained(tmp_path)
    rows = torch.randint(31, (3, 2, 9))
    np.save(tmp_path / "rows.npy", rows.flatten(end_dim=1).numpy())
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in rows:
        targets = batch[:, 1:].contiguous()
        loss = model(batch[:, :-1], labels=targets, shift_labels=targets).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    parallel = {"pipeline": 3, "tensor": 2, "sequence": True, "context": 2, "expert": 4}
    result = pipesim.verify(
        {
            "model": {"huggingface": str(tmp_path), "weights": "pretrained"},
            "batch": {"micro_batch_size": 2, "batches_per_step": 1, "seq": 8}
            | {"data": str(tmp_path / "rows.npy")},
            "hardware": {"device": "h100-sxm"},
            "parallel": parallel,
            "training": {"optimizer": "sgd", "lr": 0.1, "steps": 3},
        }
    )
    assert result.verdict == "pass"
    assert result.losses == pytest.approx(losses, abs=1e-5)

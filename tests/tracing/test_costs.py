"""Traced models against stages that were measured on an H100."""

import csv
from pathlib import Path

import numpy as np
import pytest

from pipesim.scenario.loading import load
from pipesim.search.prepare import prepare

pytestmark = pytest.mark.torch
STAGES = Path(__file__).parents[2] / "benchmarks" / "measurements" / "h100_stages.csv"


def traced_stage(row):
    sizes = {name: int(row[name]) for name in ("hidden", "heads", "kv_heads", "ffn", "vocab")}
    blocks, seq = int(row["blocks"]) or 1, int(row["seq"])
    config = {
        "model_type": row["model_type"],
        "num_hidden_layers": blocks,
        "hidden_size": sizes["hidden"],
        "num_attention_heads": sizes["heads"],
        "vocab_size": sizes["vocab"],
        "max_position_embeddings": seq,
        "tie_word_embeddings": False,
    }
    if row["model_type"] == "gpt2":
        embed = ["transformer.wte"]
        body = ["transformer.wpe", f"transformer.h.0..{blocks - 1}", "transformer.ln_f"]
    else:
        config |= {"num_key_value_heads": sizes["kv_heads"], "intermediate_size": sizes["ffn"]}
        embed, body = ["model.embed_tokens"], [f"model.layers.0..{blocks - 1}", "model.norm"]
    scenario = {
        "model": {"huggingface": config, "trace": True, "dtype": "bf16", "dropout": 0},
        "batch": {"micro_batch_size": int(row["micro_batch"]), "batches_per_step": 1, "seq": seq},
        "hardware": {"device": "h100-sxm"},
        "pipeline": {"stages": [{"layers": x, "device": 0} for x in (embed, body, ["lm_head"])]},
        "training": {"optimizer": "adamw"},
        "runtime": {"framework": "pytorch"},
    }
    return prepare(load(scenario)).layout.costs.total(1 if row["part"] == "blocks" else 2, 0)


def errors(row):
    total = traced_stage(row)
    return (
        total.forward_s * 1e3 / float(row["forward_ms"]) - 1,
        (total.input_grad_s + total.weight_grad_s) * 1e3 / float(row["backward_ms"]) - 1,
        total.activation_bytes / int(row["activation_bytes"]) - 1,
    )


def measured(model_type):
    with STAGES.open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["model_type"] == model_type]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_traced_stages_take_the_measured_time_and_memory(model_type):
    forward, backward, memory = np.abs([*map(errors, measured(model_type))]).mean(axis=0)
    assert forward < 0.08
    assert backward < 0.08
    assert memory < 0.03

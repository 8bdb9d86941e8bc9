"""Qwen3: a Qwen2 with no biases, and a norm on each head's queries and keys."""

from dataclasses import replace

from pipesim.model.families.config import Key
from pipesim.model.families.llama import ATTENTION_BIAS_KEYS, llama_block, llama_modules
from pipesim.model.families.qwen2 import QWEN2, QWEN_KEYS

QK_NORM_PATHS = {"attention.q.norm": "self_attn.q_norm", "attention.k.norm": "self_attn.k_norm"}

QWEN3 = replace(
    QWEN2,
    block=lambda sizes, index: llama_block(sizes, index, qk_norm="head"),
    defaults={**QWEN2.defaults, "qkv_bias": False},
    config=replace(
        QWEN2.config, keys=QWEN_KEYS | ATTENTION_BIAS_KEYS | {"head_width": Key("head_dim", 128)}
    ),
    modules=llama_modules(QK_NORM_PATHS),
)

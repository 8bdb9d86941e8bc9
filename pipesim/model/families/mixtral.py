"""Mixtral (Jiang et al., 2024): a Llama in which each token goes through two of eight experts."""

from dataclasses import replace

from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.config import Config, ConfigClass, Key
from pipesim.model.families.llama import DECODER_KEYS, LLAMA, llama_block, llama_modules
from pipesim.model.families.moe import MoeSpec
from pipesim.model.families.rope import rope_sizes

EXPERT_PATHS = {"ffn.router": "mlp.gate", "ffn.experts": "mlp.experts"}


def shared_paths(module: str) -> dict[str, str]:
    return {f"ffn.shared.{name}": f"{module}.{name}_proj" for name in ("gate", "up", "down")}


def with_experts(
    block: BlockSpec, experts: MoeSpec, sizes: Sizes, index: int, is_dense: bool = False
) -> BlockSpec:
    """Unless the block is a dense one. `is_dense` is the family's pattern."""
    if sizes.dense_layers is not None:
        is_dense = index in sizes.dense_layers
    return block if is_dense else block._replace(ffn=experts)


def balancing_sizes(config: Config, default_weight: float = 0.001) -> Config:
    """transformers adds the balancing loss only if it is asked for the routers' logits."""
    if not config.get("output_router_logits"):
        return {}
    return {"aux_loss": config.get("router_aux_loss_coef", default_weight)}


MIXTRAL = replace(
    LLAMA,
    block=lambda sizes, index: llama_block(sizes, index)._replace(ffn=MoeSpec.of(sizes)),
    defaults={**LLAMA.defaults, "norm_epsilon": 1e-5, "rope_theta": 1e6}
    | {"experts": 8, "experts_per_token": 2, "window": 0},
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | {
            "kv_heads": Key("num_key_value_heads", 8, nullable=True),
            "ffn": Key("intermediate_size", 14336),
            "vocab": Key("vocab_size", 32000),
            "positions": Key("max_position_embeddings", 131072),
            "norm_epsilon": Key("rms_norm_eps", 1e-5),
            "window": Key("sliding_window", None, nullable=True, if_null=0),
            "experts": Key("num_local_experts", 8),
            "experts_per_token": Key("num_experts_per_tok", 2),
        },
        only_values={"is_causal": True, "router_jitter_noise": 0},
        aliases={"num_experts": "num_local_experts"},
        further_sizes=lambda config: rope_sizes(config, 1e6) | balancing_sizes(config),
    ),
    modules=llama_modules(EXPERT_PATHS),
    older_names={".mlp.": ".block_sparse_moe."},
    expert_names={"gate": "w1", "up": "w3", "down": "w2"},
)

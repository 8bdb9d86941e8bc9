"""The `model.transformer` section."""

from typing import Annotated, Literal

from pydantic import Field

from pipesim import limits
from pipesim.scenario.fields import Choice, Count, Positive, Registered, Section, Share, Whole


class RopeScaling(Section):
    """How rotary frequencies are stretched for long contexts."""

    kind: Choice[Literal["linear", "llama3", "yarn", "longrope", "dynamic"]] = Field(
        description="The scaling rule."
    )
    factor: Positive = Field(description="How many times slower the scaled frequencies turn.")
    low_frequency_factor: Positive = Field(1.0, description="`llama3`: where scaling is whole.")
    high_frequency_factor: Positive = Field(4.0, description="`llama3`: where scaling ends.")
    original_positions: Count = Field(
        8192, description="All but `linear`: the context first trained on."
    )
    beta_fast: Positive = Field(32.0, description="`yarn`: the turns at which scaling ends.")
    beta_slow: Positive = Field(1.0, description="`yarn`: the turns at which scaling is whole.")
    truncate: bool = Field(True, description="`yarn`: whether those bounds fall on whole pairs.")
    attention_factor: Positive | None = Field(
        None, description="`yarn`, `longrope`: scales the rotated values. Default: the paper's."
    )
    short_factors: tuple[Positive, ...] | None = Field(
        None, description="`longrope`: each pair's factor, within `original_positions`."
    )
    long_factors: tuple[Positive, ...] | None = Field(
        None, description="`longrope`: each pair's factor in a longer sequence."
    )


class Transformer(Section):
    """A transformer by its sizes. What is left out follows the family's conventions."""

    family: Annotated[str, Registered("pipesim.model.families", "FAMILIES")] = Field(
        description="The architecture."
    )
    layers: Count = Field(le=limits.LAYERS, description="Number of blocks.")
    hidden: Count = Field(description="Width of the residual stream.")
    heads: Count = Field(description="Query heads.")
    kv_heads: Count | None = Field(None, description="Key and value heads. Default: `heads`.")
    head_width: Count | None = Field(None, description="Default: `hidden` / `heads`.")
    ffn: Count | None = Field(None, description="Inner width of the feed-forward network.")
    vocab: Count | None = Field(None, description="Rows of the embedding.")
    tied: bool | None = Field(None, description="Whether the head uses the embedding's weight.")
    positions: Count | None = Field(None, description="Longest sequence. Default: `batch.seq`.")
    distinct_blocks: Count | None = Field(
        None, description="Block N uses the weights of block N modulo this. Default: no sharing."
    )
    extra_heads: Whole = Field(
        0,
        le=16,
        description="Multi-token prediction. Each is a layer `mtp.N`, with a block and a lookup in "
        "the embedding, and a layer `mtp.N.head` that shares the head's weight.",
    )
    padding_index: int | None = Field(
        None, description="The token whose lookups give no gradient: PyTorch's `padding_idx`."
    )
    token_types: Count | None = Field(None, description="`bert`: rows of the segment embedding.")
    activation: Choice[Literal["gelu", "gelu_tanh", "relu", "silu", "squared_relu"]] | None = Field(
        None, description="Of the feed-forward network."
    )
    norm_epsilon: Positive | None = Field(None, description="Added to the variance in each norm.")
    rope_theta: Positive | None = Field(None, description="Base of the rotary frequencies.")
    rope_scaling: RopeScaling | None = Field(None, description="Long-context rotary scaling.")
    rope_width: Whole | None = Field(
        None, description="Partial rotary and latent attention: how many values of a head turn."
    )
    rope_interleaved: bool | None = Field(
        None, description="DeepSeek, Llama 4: whether neighbouring values turn together."
    )
    no_rope_layers: tuple[Whole, ...] | None = Field(
        None, description="`llama4_text`: the blocks without positions. Default: every fourth."
    )
    window: Whole | None = Field(
        None, description="The keys that a query of a local block sees, or 0 for all."
    )
    chunk: Whole | None = Field(
        None, description="`llama4_text`: local blocks attend within runs of this many tokens."
    )
    local_layers: tuple[Whole, ...] | None = Field(
        None, description="The blocks with a window or chunks. Default: the family's pattern."
    )
    local_rope_theta: Positive | None = Field(
        None, description="`gemma3_text`: `rope_theta` for local blocks."
    )
    local_rope_scaling: RopeScaling | None = Field(
        None, description="`gemma3_text`: `rope_scaling` for local blocks."
    )
    attention_scale: Positive | None = Field(
        None, description="Gemma, DeepSeek: of the scores. Default: 1 / sqrt(`head_width`)."
    )
    qk_norm: bool | None = Field(
        None, description="`llama4_text`: whether rotated queries and keys are normalised."
    )
    temperature_scale: Annotated[float, Field(ge=0)] | None = Field(
        None, description="`llama4_text`: how much later queries grow in `no_rope_layers`."
    )
    temperature_interval: Count | None = Field(
        None, description="`llama4_text`: the positions between two steps of that growth."
    )
    q_lora_rank: Whole | None = Field(
        None, description="Latent attention: width of the queries' latent, or 0 for none."
    )
    kv_lora_rank: Count | None = Field(
        None, description="Latent attention: width of the latent of keys and values."
    )
    value_width: Count | None = Field(None, description="Latent attention: of a head's values.")
    parallel_residual: bool | None = Field(
        None, description="`gpt_neox`: whether both halves of a block read the block's input."
    )
    logit_cap: Positive | None = Field(
        None, description="`gemma3_text`: a soft limit on the logits. Default: none."
    )
    qkv_bias: bool | None = Field(None, description="Bias on queries, keys and values.")
    output_bias: bool | None = Field(None, description="Bias on the attention's output.")
    ffn_bias: bool | None = Field(None, description="Bias in the feed-forward network.")
    experts: Count | None = Field(None, description="Routed experts in each expert layer.")
    experts_per_token: Count | None = Field(None, description="How many a token goes through.")
    expert_ffn: Count | None = Field(None, description="Inner width of one. Default: `ffn`.")
    shared_ffn: Whole | None = Field(
        None, description="Inner width of the shared expert, which every token goes through."
    )
    expert_groups: Count | None = Field(None, description="Equal runs that the experts form.")
    groups_per_token: Count | None = Field(None, description="How many a token may choose from.")
    renormalize_routing: bool | None = Field(
        None, description="Whether the scores of a token's experts are divided by their sum."
    )
    routing_scale: Positive | None = Field(None, description="A factor on the routed experts.")
    dense_layers: tuple[Whole, ...] | None = Field(
        None, description="The blocks without experts. Default: none, but `deepseek_v3`'s first 3."
    )
    swiglu_limit: Positive | None = Field(
        None, description="`gpt_oss`: where an expert's inner values are clamped."
    )
    swiglu_alpha: Positive | None = Field(
        None, description="`gpt_oss`: the factor inside an expert's sigmoid."
    )
    aux_loss: Annotated[float, Field(ge=0)] | None = Field(
        None, description="The model's own default for `training.aux_loss`."
    )
    embedding_dropout: Share = Field(0.0, description="`model.dropout` overrides it.")
    attention_dropout: Share = Field(0.0, description="`model.dropout` overrides it.")
    residual_dropout: Share = Field(0.0, description="`model.dropout` overrides it.")

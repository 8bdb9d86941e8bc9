"""What one transformer block is made of. Blocks with equal descriptions are built once."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from pipesim.model.families.moe import MoeSpec
from pipesim.ops.rotary import Rope, TemperatureTuning
from pipesim.scenario.transformer import Transformer

if TYPE_CHECKING:

    class Sizes(Transformer):
        """The `model.transformer` section once its family's defaults are filled in."""

        kv_heads: int
        head_width: int
        ffn: int
        vocab: int
        tied: bool
        positions: int
        activation: Literal["gelu", "gelu_tanh", "relu", "silu", "squared_relu"]
        norm_epsilon: float
        qkv_bias: bool
        output_bias: bool
        ffn_bias: bool
else:
    Sizes = Transformer


class LatentSpec(NamedTuple):
    q_rank: int
    """0 if the queries come straight from the block's input."""
    kv_rank: int
    value_width: int


class AttentionSpec(NamedTuple):
    heads: int
    kv_heads: int
    head_width: int
    qkv_bias: bool
    output_bias: bool
    rope: Rope | None
    causal: bool
    packs_qkv: bool
    """Whether one projection gives the queries, the keys and the values."""
    window: int = 0
    chunk: int = 0
    scale: float | None = None
    qk_norm: Literal["head", "whole", "weightless"] | None = None
    """Over each head, over all of them together, or over each after rotation with no weight."""
    has_sinks: bool = False
    temperature: TemperatureTuning | None = None
    latent: LatentSpec | None = None

    @classmethod
    def of(
        cls, sizes: Sizes, *, causal: bool = True, packs_qkv: bool = False, is_local: bool = True
    ) -> Self:
        rope = None
        if is_local and sizes.local_rope_theta:
            rope = Rope(sizes.local_rope_theta, sizes.local_rope_scaling)
        elif sizes.rope_theta and sizes.rope_width != 0:
            interleaved = bool(sizes.rope_interleaved)
            rope = Rope(sizes.rope_theta, sizes.rope_scaling, sizes.rope_width, 0, interleaved)
        heads = sizes.heads, sizes.kv_heads, sizes.head_width
        plain = cls(*heads, sizes.qkv_bias, sizes.output_bias, rope, causal, packs_qkv)
        window, chunk = (sizes.window or 0, sizes.chunk or 0) if is_local else (0, 0)
        return plain._replace(window=window, chunk=chunk, scale=sizes.attention_scale)


class FfnSpec(NamedTuple):
    width: int
    activation: str
    bias: bool
    gated: bool
    """Whether it has a gate beside its up projection, as SwiGLU does."""

    @classmethod
    def of(cls, sizes: Sizes, *, gated: bool = False) -> Self:
        return cls(sizes.ffn, sizes.activation, sizes.ffn_bias, gated)


class BlockSpec(NamedTuple):
    attention: AttentionSpec
    ffn: FfnSpec | MoeSpec
    norm_position: Literal["pre", "post", "output", "sandwich"] = "pre"
    """On each branch's input, after each residual sum, on each branch's output, or on both ends."""
    is_parallel: bool = False
    """Whether both branches read the block's input."""

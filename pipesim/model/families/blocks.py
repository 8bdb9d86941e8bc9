"""What one transformer block is made of. Blocks with equal descriptions are built once."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from pipesim.ops.rotary import Rope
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
        activation: Literal["gelu", "gelu_tanh", "relu", "silu"]
        norm_epsilon: float
        qkv_bias: bool
        output_bias: bool
        ffn_bias: bool
else:
    Sizes = Transformer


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

    @classmethod
    def of(cls, sizes: Sizes, *, causal: bool = True, packs_qkv: bool = False) -> Self:
        rope = Rope(sizes.rope_theta, sizes.rope_scaling) if sizes.rope_theta else None
        heads = sizes.heads, sizes.kv_heads, sizes.head_width
        return cls(*heads, sizes.qkv_bias, sizes.output_bias, rope, causal, packs_qkv)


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
    ffn: FfnSpec
    norm_position: Literal["pre", "post"] = "pre"
    """On each branch's input, or after each residual sum."""

"""The attention half of a block, from its description."""

from pipesim.model.building import BodyBuilder
from pipesim.model.families.blocks import AttentionSpec, LatentSpec, Sizes
from pipesim.model.parts import linear, norm
from pipesim.model.styles import ByHead, Colwise, Rowwise, SharedHead
from pipesim.ops.attention import Attention
from pipesim.ops.combining import AppendToHeads
from pipesim.ops.norms import RmsNorm
from pipesim.ops.rotary import Rotary

LATENTS = ("attention.kv_down.norm", "attention.k.rotary")
"""All that latent attention needs of an earlier token: its latent, and its key's rotated part."""
_LATENT_EPSILON = 1e-6
"""transformers gives the latents' norms this, whatever the config says."""


def attention(body: BodyBuilder, spec: AttentionSpec, x: str, sizes: Sizes, dropout: float) -> str:
    if spec.latent:
        operands = _from_latents(body, spec, spec.latent, x, sizes)
    else:
        operands = _projected(body, spec, x, sizes)
    if spec.temperature:
        operands[0] = body.add("attention.q.temperature", spec.temperature, operands[0])
    if spec.has_sinks:
        operands.append(body.weight("attention.sinks", spec.heads))
    op = Attention(
        spec.heads,
        spec.kv_heads,
        spec.causal,
        dropout,
        window=spec.window,
        chunk=spec.chunk,
        scale=spec.scale,
        has_sinks=spec.has_sinks,
    )
    x = body.add("attention.core", op, *operands, style=ByHead(op.heads) if op.has_sinks else None)
    value_width = spec.latent.value_width if spec.latent else spec.head_width
    shape = (sizes.hidden, spec.heads * value_width)
    return linear(body, "attention.output", x, shape, spec.output_bias, Rowwise())


def _projected(body: BodyBuilder, spec: AttentionSpec, x: str, sizes: Sizes) -> list[str]:
    """Queries, keys and values, or one tensor with all three."""
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    apart = {"q": heads[:1], "k": heads[1:2], "v": heads[2:]}
    operands = []
    for name, counts in ({"qkv": heads} if spec.packs_qkv else apart).items():
        shape, style = (sum(counts) * spec.head_width, sizes.hidden), Colwise(counts)
        operands.append(linear(body, f"attention.{name}", x, shape, spec.qkv_bias, style))
    q_and_k = zip(operands, heads[:2], strict=False)
    operands[:2] = [_normed_and_rotated(body, spec, *each, sizes) for each in q_and_k]
    return operands


def _normed_and_rotated(
    body: BodyBuilder, spec: AttentionSpec, name: str, heads: int, sizes: Sizes
) -> str:
    x, width = name, spec.head_width
    if spec.qk_norm == "head":
        x = norm(body, f"{name}.norm.", x, sizes, width, head_width=width)
    elif spec.qk_norm == "whole":
        x = norm(body, f"{name}.norm.", x, sizes, heads * width, ByHead(heads))
    if spec.rope:
        x = body.add(f"{name}.rotary", Rotary(heads, spec.rope), x)
    if spec.qk_norm == "weightless":
        x = body.add(f"{name}.norm", RmsNorm(sizes.norm_epsilon, head_width=width), x)
    return x


def _from_latents(
    body: BodyBuilder, spec: AttentionSpec, latent: LatentSpec, x: str, sizes: Sizes
) -> list[str]:
    """Multi-head latent attention (DeepSeek-V2, 2024, section 2.1).

    Each head's key ends in a rotated part that all heads share. As in Megatron, every tensor rank
    computes the narrow latents, and expands them for its own heads.
    """
    assert spec.rope
    assert spec.rope.width
    heads, rope_width = spec.heads, spec.rope.width
    plain_width = spec.head_width - rope_width

    def down(name: str, width: int) -> str:
        return linear(body, f"attention.{name}", x, (width, sizes.hidden), spec.qkv_bias)

    def compressed(name: str, rank: int) -> str:
        prefix = f"attention.{name}.norm."
        return norm(body, prefix, down(name, rank), sizes, rank, epsilon=_LATENT_EPSILON)

    def up(name: str, source: str, rank: int, width: int) -> str:
        shape = (heads * width, rank)
        return linear(body, f"attention.{name}", source, shape, False, Colwise((heads,)))

    if latent.q_rank:
        q = up("q_up", compressed("q_down", latent.q_rank), latent.q_rank, spec.head_width)
    else:
        q = up("q", x, sizes.hidden, spec.head_width)
    q = body.add("attention.q.rotary", Rotary(heads, spec.rope._replace(start=plain_width)), q)
    kv, shared = compressed("kv_down", latent.kv_rank), down("k_shared", rope_width)
    shared = body.add(LATENTS[1], Rotary(1, spec.rope), shared, style=SharedHead())
    k = up("k_up", kv, latent.kv_rank, plain_width)
    v = up("v_up", kv, latent.kv_rank, latent.value_width)
    return [q, body.add("attention.k.joined", AppendToHeads(plain_width), k, shared), v]

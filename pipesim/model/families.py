"""What each transformer family does by convention, and sizes with nothing left open."""

from dataclasses import dataclass
from math import isqrt
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.ops.norms import LayerNorm, RmsNorm
from pipesim.scenario.transformer import Transformer


@dataclass(frozen=True)
class Family:
    norm: type[RmsNorm]
    rotary: bool
    """Otherwise positions are learned."""
    gated: bool
    """Whether the feed-forward network has a gate beside its up projection."""
    packs_qkv: bool
    defaults: dict[str, Any]
    is_encoder: bool = False
    """As BERT: attention both ways, norms after each residual, and a masked-language head."""


def _biases(qkv: bool, others: bool) -> dict[str, bool]:
    return {"qkv_bias": qkv, "output_bias": others, "ffn_bias": others}


_LLAMA = {"tied": False, "activation": "silu", "norm_epsilon": 1e-6, "rope_theta": 10_000.0}

FAMILIES = {
    "gpt2": Family(
        LayerNorm,
        rotary=False,
        gated=False,
        packs_qkv=True,
        defaults={"vocab": 50257, "tied": True, "activation": "gelu_tanh", "norm_epsilon": 1e-5}
        | _biases(qkv=True, others=True),
    ),
    "llama": Family(
        RmsNorm,
        rotary=True,
        gated=True,
        packs_qkv=False,
        defaults=_LLAMA | {"vocab": 32000} | _biases(qkv=False, others=False),
    ),
    "qwen2": Family(
        RmsNorm,
        rotary=True,
        gated=True,
        packs_qkv=False,
        defaults=_LLAMA | {"vocab": 151936} | _biases(qkv=True, others=False),
    ),
    "bert": Family(
        LayerNorm,
        rotary=False,
        gated=False,
        packs_qkv=False,
        defaults={"vocab": 30522, "tied": True, "activation": "gelu", "norm_epsilon": 1e-12}
        | {"token_types": 2}
        | _biases(qkv=True, others=True),
        is_encoder=True,
    ),
}


def completed(sizes: Transformer, seq: int, key: str = "model.transformer") -> Transformer:
    """The sizes with the family's conventions filled in, checked against each other."""
    family = FAMILIES[sizes.family]
    if sizes.head_width is None:
        require_divisor(sizes.heads, sizes.hidden, "hidden", f"{key}.heads")
    require_divisor(sizes.kv_heads or 1, sizes.heads, "heads", f"{key}.kv_heads")
    if not family.rotary and (sizes.rope_theta or sizes.rope_scaling):
        raise ScenarioError(f"{sizes.family} learns its positions. Remove the rope keys.", key)
    if getattr(sizes, stray := "extra_heads" if family.is_encoder else "token_types"):
        raise ScenarioError(f"does not apply to {sizes.family}. Remove it.", f"{key}.{stray}")
    if (sizes.distinct_blocks or 0) > sizes.layers:
        message = f"is more than the {sizes.layers} layers. Lower it."
        raise ScenarioError(message, f"{key}.distinct_blocks")
    if not family.rotary and seq > (sizes.positions or seq):
        message = f"is {seq}, but the model has learned only {sizes.positions} positions."
        raise ScenarioError(f"{message} Shorten it.", "batch.seq")
    # A gated network has three matrices, so Llama takes 2/3 of the usual width, in steps of 256.
    ffn = -(-8 * sizes.hidden // 3 // 256) * 256 if family.gated else 4 * sizes.hidden
    defaults = family.defaults | {
        "kv_heads": sizes.heads,
        "head_width": sizes.hidden // sizes.heads,
        "ffn": ffn,
        "positions": seq,
    }
    filled = {name: value for name, value in defaults.items() if getattr(sizes, name) is None}
    if (index := sizes.padding_index) is not None:
        vocab = sizes.vocab or defaults["vocab"]
        if not -vocab <= index < vocab:
            message = f"the padding token {index} is outside the vocabulary of {vocab}."
            raise ScenarioError(message, f"{key}.padding_index")
        filled["padding_index"] = index % vocab  # as in PyTorch, -1 is the last row
    return sizes.model_copy(update=filled)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def require_divisor(divisor: int, whole: int, whole_name: str, key: str) -> None:
    if whole % divisor:
        nearest = sorted(sorted(divisors(whole), key=lambda each: (abs(each - divisor), each))[:3])
        raise ScenarioError(
            f"{divisor} does not divide {whole_name} = {whole}. The nearest that do: "
            f"{', '.join(map(str, nearest))}.",
            key,
        )

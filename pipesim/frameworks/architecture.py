"""What a transformer computes, whichever family and keys describe it.

A framework's settings express a model if reading them back gives the same traits. So nobody has to
keep a list of what they cannot express.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import log
from typing import Any, Self

from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.model.families import FAMILIES
from pipesim.model.families.base import PARTICULAR_KEYS, Family
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec, Sizes
from pipesim.model.families.moe import EXPERT_KEYS, MoeSpec
from pipesim.model.graph import Graph
from pipesim.ops.rotary import Rope, yarn_amplitude
from pipesim.scenario.loading import load
from pipesim.scenario.transformer import RopeScaling, Transformer

_DROPOUTS = ("embedding_dropout", "attention_dropout", "residual_dropout")
_ALWAYS_SHOWN = ("family", "layers", "hidden", "heads", "ffn", "vocab", "experts")
_BOUND_TO = {
    **dict.fromkeys(("qkv_bias", "output_bias", "activation"), "ffn_bias"),
    "embedding_dropout": "residual_dropout",
    "renormalize_routing": "experts_per_token",
}
"""Keys whose values a framework may have only beside certain values of another."""
_ANY_LENGTH = 2**62
_PLAIN: dict[str, Any] = {
    **dict.fromkeys(("window", "chunk", "shared_ffn", "temperature_scale", "q_lora_rank"), 0),
    **dict.fromkeys(("qk_norm", "parallel_residual", "rope_interleaved"), False),
    **dict.fromkeys(("expert_groups", "groups_per_token", "routing_scale"), 1),
    **{name: [] for name in ("dense_layers", "no_rope_layers")},
}
"""The value with which each of these keys does nothing, which is not every family's default."""


@dataclass(frozen=True)
class Architecture:
    sizes: Sizes
    seq: int

    @classmethod
    def of(cls, job: Job, graph: Graph) -> Self:
        assert graph.transformer
        rates = {} if job.model.dropout is None else dict.fromkeys(_DROPOUTS, job.model.dropout)
        return cls(graph.transformer.model_copy(update=rates), job.batch.seq or 0)

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], seq: int) -> Self:
        """From those of `model.transformer`."""
        sizes = load({"model": {"transformer": dict(keys)}}).model.transformer
        assert sizes
        return cls(FAMILIES[sizes.family].completed(sizes, seq, "model.transformer"), seq)

    def get(self, key: str) -> Any:
        found: Any = self.sizes
        for part in key.split("."):
            found = found and getattr(found, part)
        return found

    @property
    def family(self) -> Family:
        return FAMILIES[self.sizes.family]

    @cached_property
    def blocks(self) -> list[BlockSpec]:
        return [self.family.block(self.sizes, index) for index in range(self.sizes.layers)]

    @property
    def attention(self) -> AttentionSpec:
        return self.blocks[0].attention

    @cached_property
    def moe(self) -> MoeSpec | None:
        return next((each.ffn for each in self.blocks if isinstance(each.ffn, MoeSpec)), None)

    @property
    def dense_layers(self) -> list[int]:
        return [index for index, each in enumerate(self.blocks) if isinstance(each.ffn, FfnSpec)]

    @property
    def is_gated(self) -> bool:
        return all(not isinstance(each.ffn, FfnSpec) or each.ffn.gated for each in self.blocks)

    @property
    def score_amplitude(self) -> float:
        """Latent attention multiplies its scores by the square of this."""
        scale = self.sizes.attention_scale if self.attention.latent else None
        return float((scale * self.sizes.head_width**0.5) ** 0.5) if scale else 1.0

    def mscale(self, amplitude: float) -> float | None:
        """The inverse of `yarn_amplitude`, or None where no `mscale` gives that amplitude."""
        is_yarn = self.get("rope_scaling.kind") == "yarn"
        growth = 0.1 * log(self.get("rope_scaling.factor")) if is_yarn else 0
        return round((amplitude - 1) / growth, 10) if growth > 0 and amplitude >= 1 else None

    @cached_property
    def traits(self) -> dict[str, Any]:
        """By their keys in `model.transformer`, or in words where only the family decides them.
        What shows only in a longer sequence is left out."""
        sizes, family = self.sizes, self.family
        whole = ("layers", "hidden", "vocab", "tied", "norm_epsilon", "logit_cap", *_DROPOUTS)
        traits = {name: getattr(sizes, name) for name in whole} | {
            "positions": None if family.rotary else sizes.positions,
            "distinct_blocks": sizes.distinct_blocks or sizes.layers,
            "kind of norm": family.norm.__name__,
            "zero-centered norms": family.zero_centered_norms,
            "scaled embedding": family.scales_embedding,
        }
        own = {each: _block_traits(each, self.seq) for each in dict.fromkeys(self.blocks)}
        names = dict.fromkeys(name for found in own.values() for name in found)
        return traits | {name: [own[each].get(name) for each in self.blocks] for name in names}

    def unlike(self, other: "Architecture") -> list[str]:
        """The traits that the other lacks, or has otherwise."""
        ours, theirs = self.traits, other.traits
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _block_traits(block: BlockSpec, seq: int) -> dict[str, Any]:
    attention, ffn = block.attention, block.ffn
    plain = ("heads", "kv_heads", "head_width", "qkv_bias", "output_bias")
    traits = {name: getattr(attention, name) for name in plain} | {
        "window": attention.window * (attention.window < seq),
        "chunk": attention.chunk * (attention.chunk < seq),
        "attention_scale": _rounded(attention.scale or attention.head_width**-0.5),
        "QK norm": attention.qk_norm,
        "attention sinks": attention.has_sinks,
        "order of norms": block.norm_position,
        "parallel_residual": block.is_parallel,
        "activation": ffn.activation,
        "ffn_bias": ffn.bias,
    }
    if attention.temperature and attention.temperature.interval <= seq:
        traits["temperature_interval"] = attention.temperature.interval
    if attention.latent:
        traits |= zip(("q_lora_rank", "kv_lora_rank", "value_width"), attention.latent, strict=True)
    if attention.rope:
        traits |= _rope_traits(attention.rope, attention.head_width)
    if isinstance(ffn, FfnSpec):
        return traits | {"ffn": ffn.width, "gate": ffn.gated}
    routing = ffn.routing
    is_limited = routing.top_groups < routing.groups
    return traits | {
        "experts": ffn.experts,
        "expert_ffn": ffn.width,
        "shared_ffn": ffn.shared_width,
        "experts_per_token": routing.top_k,
        "renormalize_routing": routing.renormalize,
        "routing_scale": routing.scale,
        "expert_groups": is_limited and routing.groups,
        "groups_per_token": is_limited and routing.top_groups,
        "router": (routing.score, ffn.scales_input, ffn.correction_bias),
        "gated shared expert": bool(ffn.shared_width) and ffn.gates_shared,
        "swiglu_limit": ffn.clamp and ffn.clamp.limit,
        "swiglu_alpha": ffn.clamp and ffn.clamp.alpha,
    }


def _rope_traits(rope: Rope, head_width: int) -> Iterator[tuple[str, Any]]:
    yield "rope_theta", rope.theta
    yield "rope_width", rope.width or head_width
    yield "rope_interleaved", rope.interleaved
    if scaling := rope.scaling:
        own = dict(scaling) | {"attention_factor": _rounded(amplitude(scaling))}
        yield from ((f"rope_scaling.{name}", each) for name, each in own.items())


def amplitude(scaling: RopeScaling) -> float:
    """What YaRN multiplies the rotated values by."""
    usual = yarn_amplitude(scaling.factor) if scaling.kind == "yarn" else 1.0
    return scaling.attention_factor or usual


def _rounded(number: float) -> float:
    """Settings may state it through a logarithm, which loses the last digits."""
    return float(f"{number:.8g}")


def takes(family: str, key: str) -> bool:
    """Whether the family accepts this key of `model.transformer`."""
    defaults = FAMILIES[family].defaults
    if key in EXPERT_KEYS:
        return "experts" in defaults
    if key in ("rope_theta", "rope_scaling"):
        return "rope_theta" in defaults
    return key in defaults or key not in PARTICULAR_KEYS


def in_family(family: str, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes as keys that the family takes. Any feature that they leave out is turned off."""
    keys = {"family": family, **_PLAIN, **sizes}
    return {
        name: keys[name]
        for name in Transformer.model_fields
        if name in keys and takes(family, name)
    }


def shortest(keys: Mapping[str, Any], seq: int) -> dict[str, Any]:
    """Without those that the family would assume, at any length of sequence."""

    def traits(keys: Mapping[str, Any]) -> dict[str, Any]:
        return Architecture(Architecture.from_keys(keys, seq).sizes, _ANY_LENGTH).traits

    whole, kept = traits(keys), dict(keys)
    for name in [each for each in reversed([*keys]) if each not in _ALWAYS_SHOWN]:
        fewer = {other: each for other, each in kept.items() if other != name}
        try:
            kept = fewer if traits(fewer) == whole else kept
        except ScenarioError:  # the default does not suit the other sizes
            continue
    return kept


def lost_traits(job: Job, arch: Architecture, read_back: Architecture) -> Iterator[tuple[str, str]]:
    """A scenario key and a description, for each trait that differs in what was read back."""
    lost = arch.unlike(read_back)
    keyed = [name for name in lost if name.partition(".")[0] in Transformer.model_fields]
    if own := [name for name in lost if name not in keyed]:
        names = [("family", f"the family {arch.sizes.family}, with its {' and '.join(own)}")]
    else:
        names = [(name, _in_words(arch, name)) for name in keyed]
    for name, words in names:
        yield f"model.transformer.{name}" if job.model.transformer else "model.huggingface", words


def _in_words(arch: Architecture, name: str) -> str:
    def stated(name: str) -> str:
        return name if arch.get(name) is None else f"{name} {arch.get(name)}".lower()

    beside = f"beside {stated(_BOUND_TO[name])}" if name in _BOUND_TO else "in this model"
    return f"{stated(name)} {beside}, of the family {arch.sizes.family}"


def beyond_a_language_model(job: Job) -> Iterator[tuple[str, str]]:
    """What a pretraining script has no settings for, by key and in words."""
    assert job.training
    model, loss = job.model, job.training.loss
    has_padding = model.transformer and model.transformer.padding_index is not None
    found = {
        "model.lora": model.lora and "adapters",
        "model.frozen": model.frozen and "frozen weights",
        "model.transformer.padding_index": has_padding and "a padding_index",
        "training.loss.op": loss.op != "cross_entropy" and f"a {loss.op} loss",
        "training.loss.output": loss.output not in (None, "head") and "a loss before the head",
    }
    return ((key, str(what)) for key, what in found.items() if what)

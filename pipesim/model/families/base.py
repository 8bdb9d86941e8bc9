"""All that is particular to one family: its blocks, defaults, config keys and module names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from pipesim.errors import ScenarioError
from pipesim.model.divisors import require_divisor
from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.checks import check_completed
from pipesim.model.families.config import ConfigClass
from pipesim.model.families.miniature import miniature_sizes
from pipesim.model.families.moe import EXPERT_KEYS
from pipesim.ops.norms import RmsNorm
from pipesim.scenario.transformer import Transformer

EXPERTS = "ffn.experts."
PARTICULAR_KEYS = (
    *("rope_width", "rope_interleaved", "no_rope_layers", "window", "chunk", "local_layers"),
    *("local_rope_theta", "local_rope_scaling", "attention_scale", "qk_norm"),
    *("temperature_scale", "temperature_interval", "q_lora_rank", "kv_lora_rank", "value_width"),
    *("parallel_residual", "logit_cap", "dense_layers", "swiglu_limit", "swiglu_alpha"),
)
"""A family takes one of these only if its `defaults` has it, be it as None."""


class Module(NamedTuple):
    """Where transformers keeps one kind of layer."""

    path: str
    """From the language model. For blocks, that of their list."""
    children: Mapping[str, str] = {}
    """From our name for a part of the layer to its path in the module. "" is the layer's own.

    Parts with one path are fused there, row after row, in the order that the layer has them.
    """
    fused_by_head: tuple[str, ...] = ()
    """The paths where fused parts take turns instead, a head at a time."""

    def parameter(self, weight: str) -> str:
        """The name within this module of a weight that has this name within the layer."""
        part, _, kind = weight.rpartition(".")
        if part.endswith((".lora_A", ".lora_B")):
            part, _, adapter = part.rpartition(".")
            kind = f"{adapter}.{kind}"
        if part.startswith(EXPERTS):
            experts, own = self.children[EXPERTS[:-1]], part.removeprefix(EXPERTS)
            if kind.startswith("lora_"):
                return f"{experts}.{own}_proj.{kind}"
            fused = "down_proj" if own == "down" else "gate_up_proj"  # one for all the experts
            return f"{experts}.{fused}{'_bias' * (kind == 'bias')}"
        child = self.children.get(part, part)
        return f"{child}.{kind}" if child else kind


def biases(*, qkv: bool, others: bool) -> dict[str, bool]:
    return {"qkv_bias": qkv, "output_bias": others, "ffn_bias": others}


@dataclass(frozen=True, eq=False)
class Family:
    block: Callable[[Sizes, int], BlockSpec]
    """Describes the block with that index, so blocks may differ."""
    norm: type[RmsNorm]
    defaults: Mapping[str, Any]
    """For the keys of `model.transformer`. With no `rope_theta`, positions are learned.

    A default may be a function of the sizes, with the plain defaults filled in.
    """
    config: ConfigClass
    modules: Mapping[str, Module]
    """For `embed`, `block`, `norm` and `head`."""
    default_ffn: Callable[[int], int] = lambda hidden: 4 * hidden
    zero_centered_norms: bool = False
    scales_embedding: bool = False
    """By the square root of its width."""
    is_encoder: bool = False
    """As BERT: a segment embedding with a norm, and a masked-language head."""
    transposes_blocks: bool = False
    """Whether checkpoints have the blocks' matrices as [in, out], as GPT-2's Conv1D does."""
    transposes_experts: bool = False
    """Whether they have the experts' fused matrices as [experts, in, out]."""
    interleaves_experts: bool = False
    """Whether the rows of the gate and of the up projection take turns there."""
    expert_names: Mapping[str, str] = field(default_factory=dict)
    """Where each expert is stored apart: the names of its layers, if not such as `up_proj`."""
    older_names: Mapping[str, str] = field(default_factory=dict)
    """What a checkpoint may have instead of a piece of a weight's name."""
    miniature: Callable[[Sizes, int], dict[str, Any]] = miniature_sizes
    """For a head width, small sizes that keep every feature and that two ranks can shard."""

    @property
    def rotary(self) -> bool:
        return "rope_theta" in self.defaults

    def module_path(self, layer: str) -> str:
        """What transformers calls one of our layers, such as `model.layers.3` for `block.3`."""
        kind, dot, index = layer.partition(".")
        return self.modules[kind].path + dot + index

    def parameter_name(self, weight: str) -> str:
        """What transformers calls one of our weights. One that it lacks keeps our name."""
        kind, _, inside = weight.partition(".")
        if kind not in self.modules:
            return weight
        layer = kind
        if kind == "block":
            index, _, inside = inside.partition(".")
            layer = f"block.{index}"
        return f"{self.module_path(layer)}.{self.modules[kind].parameter(inside)}"

    def expert_name(self, part: str) -> str:
        """Of one expert's `gate`, `up` or `down`, where each expert is stored apart."""
        return self.expert_names.get(part, f"{part}_proj")

    def name_in_each_expert(self, weight: str) -> str | None:
        """The hub's name, with `*` for the expert's number, if it has that weight of each apart."""
        if self.transposes_experts or EXPERTS not in weight or not weight.startswith("block."):
            return None
        part, _, kind = weight.partition(EXPERTS)[2].partition(".")
        block = self.parameter_name(weight).partition(".experts.")[0]
        return f"{block}.experts.*.{self.expert_name(part)}.{kind}"

    def spellings(self, name: str) -> Iterator[str]:
        """What checkpoints call a parameter of the language model."""
        older = [name.replace(now, then) for now, then in self.older_names.items() if now in name]
        base_model = self.modules["embed"].path.partition(".")[0] + "."
        for each in (name, *older):
            yield each
            yield each.removeprefix(base_model)  # saved without its head
            yield f"language_model.{each}"  # within a multimodal model, as the hub has it
            yield f"model.language_model.{each.removeprefix(base_model)}"  # as transformers does
            yield f"base_model.model.{each}"  # saved by PEFT

    def is_fused_by_head(self, weight: str) -> bool:
        name = self.parameter_name(weight)
        return any(f".{path}." in name for path in self.modules["block"].fused_by_head)

    @property
    def fuses_projections(self) -> bool:
        """Whether transformers computes several of our linear layers in one matmul."""
        paths = self.modules["block"].children
        return paths.get("attention.q", "q") == paths.get("attention.k", "k")

    def is_transposed(self, weight: str) -> bool:
        """In transformers, against our [out, in]."""
        if not weight.endswith(".weight") or ".lora_" in weight:
            return False
        if EXPERTS in weight:
            return self.transposes_experts
        return self.transposes_blocks and weight.startswith("block.")

    def completed(self, sizes: Transformer, seq: int, key: str) -> Sizes:
        """The sizes with the defaults filled in, checked against each other."""
        self._check(sizes, seq, key)
        defaults = {
            "kv_heads": sizes.heads,
            "head_width": sizes.hidden // sizes.heads,
            "ffn": self.default_ffn(sizes.hidden),
            "positions": seq,
            **self.defaults,
        }
        filled = {name: value for name, value in defaults.items() if getattr(sizes, name) is None}
        if (index := sizes.padding_index) is not None:
            vocab = sizes.vocab or defaults["vocab"]
            if not -vocab <= index < vocab:
                message = f"the padding token {index} is outside the vocabulary of {vocab}."
                raise ScenarioError(message, f"{key}.padding_index")
            filled["padding_index"] = index % vocab  # as in PyTorch, -1 is the last row
        sizes = sizes.model_copy(update=filled)
        derived = {name: rule(sizes) for name, rule in filled.items() if callable(rule)}
        completed = cast("Sizes", sizes.model_copy(update=derived))
        check_completed(completed, key)
        return completed

    def _check(self, sizes: Transformer, seq: int, key: str) -> None:
        if sizes.head_width is None and "head_width" not in self.defaults:
            require_divisor(sizes.heads, sizes.hidden, "hidden", f"{key}.heads")
        require_divisor(sizes.kv_heads or 1, sizes.heads, "heads", f"{key}.kv_heads")
        if not self.rotary and (sizes.rope_theta or sizes.rope_scaling):
            raise ScenarioError(f"{sizes.family} learns its positions. Remove the rope keys.", key)
        does_not_apply = f"does not apply to {sizes.family}. Remove it."
        stray = "extra_heads" if self.is_encoder else "token_types"
        if getattr(sizes, stray):
            raise ScenarioError(does_not_apply, f"{key}.{stray}")
        for name in PARTICULAR_KEYS:
            if getattr(sizes, name) is not None and name not in self.defaults:
                raise ScenarioError(does_not_apply, f"{key}.{name}")
        for name in EXPERT_KEYS:
            if getattr(sizes, name) is not None and "experts" not in self.defaults:
                raise ScenarioError(f"{sizes.family} has no experts. Remove it.", f"{key}.{name}")
        if (sizes.distinct_blocks or 0) > sizes.layers:
            message = f"is more than the {sizes.layers} layers. Lower it."
            raise ScenarioError(message, f"{key}.distinct_blocks")
        if not self.rotary and seq > (sizes.positions or seq):
            message = f"is {seq}, but the model has learned only {sizes.positions} positions."
            raise ScenarioError(f"{message} Shorten it.", "batch.seq")

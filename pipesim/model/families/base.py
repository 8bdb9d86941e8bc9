"""All that is particular to one family: its blocks, defaults, config keys and module names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from pipesim.errors import ScenarioError
from pipesim.model.divisors import require_divisor
from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.config import ConfigClass
from pipesim.ops.norms import RmsNorm
from pipesim.scenario.transformer import Transformer


class Module(NamedTuple):
    """Where transformers keeps one kind of layer."""

    path: str
    """From the language model. For blocks, that of their list."""
    children: Mapping[str, str] = {}
    """From our name for a part of the layer to its path in the module. "" is the layer's own."""

    def parameter(self, weight: str) -> str:
        """The name within this module of a weight that has this name within the layer."""
        part, _, kind = weight.rpartition(".")
        child = self.children.get(part, part)
        return f"{child}.{kind}" if child else kind


def miniature_sizes(sizes: Sizes, head_width: int) -> dict[str, Any]:
    """Four heads, which are grouped if the model's are."""
    return {
        "hidden": 4 * head_width,
        "heads": 4,
        "kv_heads": 4 if sizes.kv_heads == sizes.heads else 2,
        "head_width": head_width,
        "ffn": 6 * head_width,
    }


def biases(*, qkv: bool, others: bool) -> dict[str, bool]:
    return {"qkv_bias": qkv, "output_bias": others, "ffn_bias": others}


@dataclass(frozen=True, eq=False)
class Family:
    block: Callable[[Sizes, int], BlockSpec]
    """Describes the block with that index, so blocks may differ."""
    norm: type[RmsNorm]
    defaults: Mapping[str, Any]
    """For the keys of `model.transformer`. With no `rope_theta`, positions are learned."""
    config: ConfigClass
    modules: Mapping[str, Module]
    """For `embed`, `block`, `norm` and `head`."""
    default_ffn: Callable[[int], int] = lambda hidden: 4 * hidden
    is_encoder: bool = False
    """As BERT: a segment embedding with a norm, and a masked-language head."""
    transposes_blocks: bool = False
    """Whether checkpoints have the blocks' matrices as [in, out], as GPT-2's Conv1D does."""
    older_endings: Mapping[str, str] = field(default_factory=dict)
    """How a weight's name may end in a checkpoint instead."""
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

    def is_transposed(self, weight: str) -> bool:
        """In transformers, against our [out, in]. A vector is the same either way."""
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
        return cast("Sizes", sizes.model_copy(update=filled))

    def _check(self, sizes: Transformer, seq: int, key: str) -> None:
        if sizes.head_width is None:
            require_divisor(sizes.heads, sizes.hidden, "hidden", f"{key}.heads")
        require_divisor(sizes.kv_heads or 1, sizes.heads, "heads", f"{key}.kv_heads")
        if not self.rotary and (sizes.rope_theta or sizes.rope_scaling):
            raise ScenarioError(f"{sizes.family} learns its positions. Remove the rope keys.", key)
        if getattr(sizes, stray := "extra_heads" if self.is_encoder else "token_types"):
            raise ScenarioError(f"does not apply to {sizes.family}. Remove it.", f"{key}.{stray}")
        if (sizes.distinct_blocks or 0) > sizes.layers:
            message = f"is more than the {sizes.layers} layers. Lower it."
            raise ScenarioError(message, f"{key}.distinct_blocks")
        if not self.rotary and seq > (sizes.positions or seq):
            message = f"is {seq}, but the model has learned only {sizes.positions} positions."
            raise ScenarioError(f"{message} Shorten it.", "batch.seq")

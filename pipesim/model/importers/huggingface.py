"""A Hugging Face config.json as transformer sizes, read as transformers 5 reads it.

Each family has a table of the keys that transformers acts on, with its defaults. Of those, what
pipesim cannot follow is refused by name. Any other key is ignored, as it is by transformers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pipesim.errors import ScenarioError
from pipesim.formats import FLOATS_BY_NUMPY_NAME
from pipesim.model.importers import hub
from pipesim.scenario import Scenario
from pipesim.scenario.transformer import Transformer
from pipesim.scenario.validation import validate

Config = dict[str, Any]

_DTYPES = FLOATS_BY_NUMPY_NAME | {"double": "fp64", "float": "fp32", "half": "fp16"}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_NEVER_SUPPORTED = ("auto_map", "per_layer_config", "quantization_config", "transformers_weights")


class Key(NamedTuple):
    """Where a config has one of the sizes."""

    name: str
    default: Any
    """What transformers takes if the key is left out."""
    nullable: bool = False


@dataclass(frozen=True)
class ConfigClass:
    """What pipesim needs to know of one of transformers' config classes."""

    head: str
    """How the name of its language model's class ends."""
    keys: Mapping[str, Key]
    """By the field of `Transformer` that each fills."""
    only_values: Config
    """Keys that change the maths, each with the one value that is supported."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Its `attribute_map`. An alias wins over the key that it stands for."""
    further_sizes: Callable[[Config], Config] = lambda config: {}


class Described(NamedTuple):
    """All that a config says about a job."""

    sizes: Transformer
    dtype: str
    eager_attention: bool
    gradient_checkpointing: bool

    def check_agrees(self, scenario: Scenario) -> None:
        """A config may also say how the model is run, which is the scenario's to say."""
        if self.eager_attention and scenario.runtime.attention != "unfused":
            raise _disagreeing("attn_implementation = 'eager'", "runtime.attention: unfused")
        training = scenario.training
        if self.gradient_checkpointing and training and training.recompute != "full":
            raise _disagreeing("gradient_checkpointing = true", "training.recompute: full")


def read(source: str) -> Described:
    path = hub.config_file(source)
    stated = hub.read_json(path)
    model_type = str(stated.get("model_type"))
    if model_type not in CONFIG_CLASSES:
        raise _unsupported("model_type", model_type, ", ".join(CONFIG_CLASSES))
    kind = CONFIG_CLASSES[model_type]
    config = {key.name: key.default for key in kind.keys.values()} | stated
    config |= {name: stated[alias] for alias, name in kind.aliases.items() if alias in stated}
    _check_supported(config, kind)
    try:
        sizes = validate(Transformer, {"family": model_type} | _sizes(config, kind), Path())
    except ScenarioError as error:
        if error.key == hub.KEY:
            raise
        name = kind.keys[error.key].name if error.key in kind.keys else error.key
        raise ScenarioError(f"{path} gives no usable `{name}`: {error.message}", hub.KEY) from None
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    return Described(
        sizes,
        _translated("dtype", dtype, _DTYPES),
        eager_attention=config.get("attn_implementation") == "eager",
        gradient_checkpointing=bool(config.get("gradient_checkpointing")),
    )


def _check_supported(config: Config, kind: ConfigClass) -> None:
    architectures = config.get("architectures") or []
    for name in architectures if isinstance(architectures, list) else [architectures]:
        if not str(name).endswith(kind.head):
            supported = f"one with a language-model head, whose name ends in {kind.head}"
            raise _unsupported("architectures", name, supported)
    for option in filter(config.get, _NEVER_SUPPORTED):
        raise _unsupported(option, config[option], "a config without it")
    for option, value in kind.only_values.items():
        if config.get(option) not in (None, value):
            raise _unsupported(option, config[option], str(value).lower())


def _sizes(config: Config, kind: ConfigClass) -> Config:
    sizes = {}
    for size, key in kind.keys.items():
        if config[key.name] is not None:
            sizes[size] = config[key.name]
        elif not key.nullable:
            raise ScenarioError(f"found null. Give a value, such as {key.default}.", size)
    option = kind.keys["activation"].name
    sizes["activation"] = _translated(option, config[option], _ACTIVATIONS)
    return sizes | kind.further_sizes(config)


def _translated(option: str, found: object, names: Mapping[str, str]) -> str:
    if str(found) not in names:
        raise _unsupported(option, found, ", ".join(names))
    return names[str(found)]


def _unsupported(option: str, found: object, supported: str) -> ScenarioError:
    return ScenarioError(
        f"the config has {option} = {found!r:.200}, which is not supported; use {supported}. "
        "A model of like shape can be described with `model.transformer`.",
        hub.KEY,
    )


def _disagreeing(option: str, setting: str) -> ScenarioError:
    message = f"the config has {option}, which transformers follows."
    return ScenarioError(f"{message} Set `{setting}`, or remove it from the config.", hub.KEY)


def _rope(config: Config) -> Config:
    """transformers 5 keeps everything in `rope_parameters`; earlier versions use several keys."""
    option = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(option) or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise _unsupported(option, rope, "one mapping for all layers")
    sizes = {"rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000.0))}
    if sizes["rope_theta"] is None:
        raise _unsupported("rope_theta", None, "a number")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":  # which turns the whole head, whatever `partial_rotary_factor` says
        return sizes
    if kind not in ("linear", "llama3"):
        raise _unsupported(f"{option}.rope_type", kind, "default, linear, llama3")
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    if share not in (None, 1):
        raise _unsupported("partial_rotary_factor", share, "1")
    scaling = {"kind": kind, "factor": rope.get("factor")}
    if kind == "llama3":
        original = "original_max_position_embeddings"
        scaling |= {
            "low_frequency_factor": rope.get("low_freq_factor"),
            "high_frequency_factor": rope.get("high_freq_factor"),
            "original_positions": config.get(original)
            or rope.get(original, config["max_position_embeddings"]),
        }
    return sizes | {"rope_scaling": scaling}


def _rope_without_windows(config: Config) -> Config:
    """Qwen2's `layer_types` decides. Without it, layers from `max_window_layers` on slide."""
    if (types := config.get("layer_types")) is not None:
        if not isinstance(types, list) or any(each != "full_attention" for each in types):
            raise _unsupported("layer_types", types, "full_attention in every layer")
    elif config.get("use_sliding_window") and config.get("sliding_window", 4096) is not None:
        first, layers = config.get("max_window_layers", 28), config["num_hidden_layers"]
        if not (isinstance(first, int) and isinstance(layers, int) and first >= layers):
            raise _unsupported("use_sliding_window", True, "false")
    return _rope(config)


_ROTARY_DECODER = {
    "layers": Key("num_hidden_layers", 32),
    "hidden": Key("hidden_size", 4096),
    "heads": Key("num_attention_heads", 32),
    "head_width": Key("head_dim", None, nullable=True),
    "tied": Key("tie_word_embeddings", False),
    "padding_index": Key("pad_token_id", None, nullable=True),
    "activation": Key("hidden_act", "silu"),
    "norm_epsilon": Key("rms_norm_eps", 1e-6),
    "attention_dropout": Key("attention_dropout", 0.0, nullable=True),
}

CONFIG_CLASSES = {
    "gpt2": ConfigClass(
        head="LMHeadModel",
        keys={
            "layers": Key("n_layer", 12),
            "hidden": Key("n_embd", 768),
            "heads": Key("n_head", 12),
            "ffn": Key("n_inner", None, nullable=True),
            "vocab": Key("vocab_size", 50257),
            "positions": Key("n_positions", 1024),
            "tied": Key("tie_word_embeddings", True),
            "activation": Key("activation_function", "gelu_new"),
            "norm_epsilon": Key("layer_norm_epsilon", 1e-5),
            "embedding_dropout": Key("embd_pdrop", 0.1),
            "attention_dropout": Key("attn_pdrop", 0.1),
            "residual_dropout": Key("resid_pdrop", 0.1),
        },
        only_values={
            "add_cross_attention": False,
            "is_causal": True,
            "scale_attn_by_inverse_layer_idx": False,
            "scale_attn_weights": True,
        },
        aliases={
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
    ),
    "llama": ConfigClass(
        head="ForCausalLM",
        keys=_ROTARY_DECODER
        | {
            "kv_heads": Key("num_key_value_heads", None, nullable=True),
            "ffn": Key("intermediate_size", 11008),
            "vocab": Key("vocab_size", 32000),
            "positions": Key("max_position_embeddings", 2048),
            "qkv_bias": Key("attention_bias", False),
            "output_bias": Key("attention_bias", False),
            "ffn_bias": Key("mlp_bias", False),
        },
        only_values={"is_causal": True},
        further_sizes=_rope,
    ),
    "qwen2": ConfigClass(
        head="ForCausalLM",
        keys=_ROTARY_DECODER
        | {
            "kv_heads": Key("num_key_value_heads", 32, nullable=True),
            "ffn": Key("intermediate_size", 22016),
            "vocab": Key("vocab_size", 151936),
            "positions": Key("max_position_embeddings", 32768),
        },
        only_values={"is_causal": True},
        further_sizes=_rope_without_windows,
    ),
    "bert": ConfigClass(
        head="ForMaskedLM",
        keys={
            "layers": Key("num_hidden_layers", 12),
            "hidden": Key("hidden_size", 768),
            "heads": Key("num_attention_heads", 12),
            "ffn": Key("intermediate_size", 3072),
            "vocab": Key("vocab_size", 30522),
            "positions": Key("max_position_embeddings", 512),
            "token_types": Key("type_vocab_size", 2),
            "tied": Key("tie_word_embeddings", True),
            "padding_index": Key("pad_token_id", 0, nullable=True),
            "activation": Key("hidden_act", "gelu"),
            "norm_epsilon": Key("layer_norm_eps", 1e-12),
            "embedding_dropout": Key("hidden_dropout_prob", 0.1),
            "attention_dropout": Key("attention_probs_dropout_prob", 0.1),
            "residual_dropout": Key("hidden_dropout_prob", 0.1),
        },
        only_values={
            "add_cross_attention": False,
            "chunk_size_feed_forward": 0,
            "is_causal": False,
            "is_decoder": False,
        },
    ),
}

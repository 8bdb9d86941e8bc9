"""A Hugging Face config.json as transformer sizes, by its family's table of keys."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, cast

from pipesim.errors import ScenarioError
from pipesim.formats import FLOATS_BY_NUMPY_NAME
from pipesim.model.families import FAMILIES
from pipesim.model.families.config import Config, ConfigClass, mapping, unsupported
from pipesim.model.importers import hub
from pipesim.model.importers.quantization import METHODS
from pipesim.scenario import Scenario
from pipesim.scenario.transformer import Transformer
from pipesim.scenario.validation import validate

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
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
}
_NEVER_SUPPORTED = ("per_layer_config", "transformers_weights")
_TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "llava": "llama",
}
"""What a multimodal config's `text_config` is, unless it says."""
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
_DERIVED_FROM = {
    "rope_width": "partial_rotary_factor",
    "expert_groups": "n_group",
    "groups_per_token": "topk_group",
    "rope_scaling.short_factors": "rope_scaling.short_factor",
    "rope_scaling.long_factors": "rope_scaling.long_factor",
}
"""For sizes that a family works out itself."""
_NEAR_MISS = 0.9
"""How like a key its misspelling is. `moe_intermediate_size` is 0.89 like `intermediate_size`."""


class Described(NamedTuple):
    """All that a config says about a job."""

    sizes: Transformer
    dtype: str
    eager_attention: bool
    gradient_checkpointing: bool
    quantization: str | None
    warnings: tuple[str, ...]

    def check_agrees(self, scenario: Scenario) -> None:
        """A config may also say how the model is run, which is the scenario's to say."""
        if self.eager_attention and scenario.runtime.attention != "unfused":
            raise _disagreeing("attn_implementation = 'eager'", "runtime.attention: unfused")
        training = scenario.training
        if self.gradient_checkpointing and training and training.recompute != "full":
            raise _disagreeing("gradient_checkpointing = true", "training.recompute: full")
        if scenario.model.weights == "pretrained" and self.quantization not in (None, *METHODS):
            message = f"the config's quantization_config is {self.quantization!r:.40}, but only"
            advice = "Use the unquantized model, or `weights: random`."
            raise ScenarioError(
                f"{message} {' and '.join(METHODS)} can be read. {advice}", "model.weights"
            )


def read(source: str | Config) -> Described:
    """From a hub id, a path, or the config itself."""
    path = hub.config_file(source) if isinstance(source, str) else None
    whole = hub.read_json(path) if path else cast("Config", source)
    stated = _text_config(whole)
    model_type = _family_name(stated)
    if model_type not in FAMILIES:
        raise unsupported("model_type", model_type, ", ".join(FAMILIES))
    kind = FAMILIES[model_type].config
    config = {key.name: key.default for key in kind.keys.values()} | stated
    config |= {name: stated[alias] for alias, name in kind.aliases.items() if alias in stated}
    _check_supported(config, kind)
    if path is None:
        _check_spelling(stated, kind)
    try:
        sizes = validate(Transformer, _sizes(config, model_type), Path())
    except ScenarioError as error:
        if error.key == hub.KEY:
            raise
        name = kind.keys[error.key].name if error.key in kind.keys else error.key
        raise ScenarioError(
            f"{path or 'the config'} gives no usable `{name}`: {error.message}", hub.KEY
        ) from None
    if config.get("is_causal", True) is None and sizes.window:
        raise unsupported("is_causal", None, "true")  # transformers' window takes it for false
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    warnings, quantization = [], None
    if stated is not whole:
        warnings.append(
            f"{whole.get('model_type')} is multimodal. This is its text model, {model_type}, "
            "without the encoders of other inputs."
        )
    if settings := mapping(whole, "quantization_config") or mapping(stated, "quantization_config"):
        quantization = str(settings.get("quant_method"))
        warnings.append(
            f"The model is released quantized ({quantization:.40}). It is simulated with its "
            "weights in `model.dtype`."
        )
    return Described(
        sizes,
        _translated("dtype", dtype, _DTYPES),
        eager_attention=config.get("attn_implementation") == "eager",
        gradient_checkpointing=bool(config.get("gradient_checkpointing")),
        quantization=quantization,
        warnings=tuple(warnings),
    )


def has_family(config: Config) -> bool:
    """Whether it is a family's language model. Any other architecture is traced."""
    stated = _text_config(config)
    if (family := FAMILIES.get(_family_name(stated))) is None:
        return False
    names = stated.get("architectures")
    return not isinstance(names, list) or all(str(x).endswith(family.config.head) for x in names)


def in_config_terms(error: ScenarioError, family: str) -> ScenarioError:
    """An error about one of the sizes, under the key that a config has for it."""
    source, _, size = error.key.removeprefix("model.").partition(".")
    if source not in ("transformer", "huggingface"):
        return error
    keys = FAMILIES[family].config.keys
    name = keys[size].name if size in keys else _DERIVED_FROM.get(size, size)
    return ScenarioError(error.message, f"{hub.KEY}.{name}".rstrip("."))


def _family_name(config: Config) -> str:
    model_type = str(config.get("model_type") or "")
    return _SAME_ARCHITECTURE.get(model_type, model_type)


def _check_spelling(stated: Config, kind: ConfigClass) -> None:
    """In a config that was typed, a slip would leave a size at its default unseen."""
    known = {key.name for key in kind.keys.values()} | set(kind.aliases)
    left_out = sorted(known - stated.keys())
    for name in sorted(map(str, stated.keys() - known)):
        meant = get_close_matches(name[:100], left_out, n=1, cutoff=_NEAR_MISS)
        if "_" not in name and name in kind.keys and kind.keys[name].name in left_out:
            meant = [kind.keys[name].name]  # as `model.transformer` calls it
        if meant:
            message = f"transformers would ignore this key. Did you mean {meant[0]!r}?"
            raise ScenarioError(message, f"{hub.KEY}.{name}")


def _text_config(config: Config) -> Config:
    """A multimodal model's language model, or else the config itself."""
    model_type, text = str(config.get("model_type")), mapping(config, "text_config")
    text_type = _family_name(text) or str(_TEXT_MODELS.get(model_type))
    is_implied = text_type.startswith(model_type)
    if model_type in FAMILIES or text_type not in FAMILIES or not (text or is_implied):
        return config
    inherited = ("dtype", "torch_dtype", "tie_word_embeddings", "attn_implementation")
    shared = {key: config[key] for key in inherited if config.get(key) is not None}
    return shared | text | {"model_type": text_type, "architectures": None}


def _check_supported(config: Config, kind: ConfigClass) -> None:
    architectures = config.get("architectures") or []
    for name in architectures if isinstance(architectures, list) else [architectures]:
        if not str(name).endswith(kind.head):
            supported = f"one with a language-model head, whose name ends in {kind.head}"
            raise unsupported("architectures", name, supported)
    if option := next(filter(config.get, _NEVER_SUPPORTED), ""):
        raise unsupported(option, config[option], "a config without it")
    for option, value in kind.only_values.items():
        if config.get(option) not in (None, value):
            raise unsupported(option, config[option], str(value).lower())


def _sizes(config: Config, model_type: str) -> Config:
    kind, sizes = FAMILIES[model_type].config, {}
    for size, key in kind.keys.items():
        if config[key.name] is not None:
            sizes[size] = config[key.name]
        elif not key.nullable:
            raise ScenarioError(f"found null. Give a value, such as {key.default}.", size)
        elif key.if_null is not None:
            sizes[size] = key.if_null
    if activation := kind.keys.get("activation"):
        sizes["activation"] = _translated(activation.name, config[activation.name], _ACTIVATIONS)
    # The further sizes are worked out from these, so these are checked first.
    checked = validate(Transformer, {"family": model_type} | sizes, Path())
    config = config | {key.name: getattr(checked, size) for size, key in kind.keys.items()}
    return {"family": model_type} | sizes | kind.further_sizes(config)


def _translated(option: str, found: object, names: Mapping[str, str]) -> str:
    if str(found) not in names:
        raise unsupported(option, found, ", ".join(names))
    return names[str(found)]


def _disagreeing(option: str, setting: str) -> ScenarioError:
    message = f"the config has {option}, which transformers follows."
    return ScenarioError(f"{message} Set `{setting}`, or remove it from the config.", hub.KEY)

"""A Hugging Face config.json as transformer sizes, by its family's table of keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.formats import FLOATS_BY_NUMPY_NAME
from pipesim.model.families import FAMILIES
from pipesim.model.families.config import Config, ConfigClass, unsupported
from pipesim.model.importers import hub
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
    "silu": "silu",
    "swish": "silu",
}
_NEVER_SUPPORTED = ("auto_map", "per_layer_config", "quantization_config", "transformers_weights")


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
    if model_type not in FAMILIES:
        raise unsupported("model_type", model_type, ", ".join(FAMILIES))
    kind = FAMILIES[model_type].config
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
            raise unsupported("architectures", name, supported)
    for option in filter(config.get, _NEVER_SUPPORTED):
        raise unsupported(option, config[option], "a config without it")
    for option, value in kind.only_values.items():
        if config.get(option) not in (None, value):
            raise unsupported(option, config[option], str(value).lower())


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
        raise unsupported(option, found, ", ".join(names))
    return names[str(found)]


def _disagreeing(option: str, setting: str) -> ScenarioError:
    message = f"the config has {option}, which transformers follows."
    return ScenarioError(f"{message} Set `{setting}`, or remove it from the config.", hub.KEY)

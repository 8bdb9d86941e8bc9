"""Any architecture of transformers, built on the meta device from its config."""

import copy
import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from pipesim.errors import ScenarioError, suggest
from pipesim.formats import FLOATS_BY_NUMPY_NAME, FORMATS
from pipesim.model.graph import Graph
from pipesim.model.importers import hub
from pipesim.model.tracing.calls import Tensor
from pipesim.model.tracing.source import graph_of
from pipesim.model.tracing.state import read_state
from pipesim.model.tracing.subject import Module, Subject, named_tensors, set_dropout
from pipesim.scenario import Scenario
from pipesim.scenario.layers import InputEntry

_HEADS = (
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_MAPPING",
)
"""Where a config names no architecture, the first of these that has its type gives one."""
_IMAGE_SIZE = 224
"""For a convolutional network, whose config has none."""


def build(scenario: Scenario) -> Graph:
    model = scenario.model
    assert model.huggingface is not None
    stated = json.dumps(hub.read_config(model.huggingface), sort_keys=True)
    module = _on_meta(stated, model.dtype, model.dropout)
    is_stored = model.weights not in (None, "random")
    takes_cache = "use_cache" in inspect.signature(module.forward).parameters
    subject = Subject(
        module,
        hub.KEY,
        model.inputs or _inputs(module, scenario.batch.seq),
        scenario.trains,
        model.dropout,
        partial(_state, module, model.huggingface, model.weights if is_stored else None),
        {"use_cache": False} if takes_cache else {},
        only_output="logits",
    )
    with _quiet():
        graph = graph_of(subject, scenario, is_stored)
    return replace(graph, warnings=(*graph.warnings, *_omissions(module.config)))


def config_of(stated: Mapping[str, Any]) -> Any:
    model_type = str(stated.get("model_type"))
    if model_type not in (known := configuration_auto.CONFIG_MAPPING):
        message = f"transformers {transformers.__version__} has no model_type {model_type!r}."
        raise ScenarioError(f"{message} {suggest(model_type, known.keys(), most=8)}", hub.KEY)
    with _building():
        return known[model_type].from_dict(copy.deepcopy(dict(stated)))


def configs_in(config: Any) -> Iterator[Any]:
    """The config and all that are nested in it."""
    yield config
    for each in vars(config).values():
        if isinstance(each, transformers.PreTrainedConfig):
            yield from configs_in(each)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, whose advice is about this machine, such as a missing kernel."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)


@contextmanager
def _building(key: str = hub.KEY) -> Iterator[None]:
    try:
        with _quiet(), torch.random.fork_rng([]):
            yield
    except ScenarioError:
        raise
    except Exception as error:  # it raises all kinds on a config that does not suit it
        reason = " ".join(str(error).split())[:300]
        message = f"transformers cannot build it ({type(error).__name__}: {reason})."
        raise ScenarioError(message, key) from error


@lru_cache(maxsize=4)
def _on_meta(stated: str, dtype: str | None, dropout: float | None) -> Module:
    config = config_of(json.loads(stated))
    own = FLOATS_BY_NUMPY_NAME.get(str(config.dtype).removeprefix("torch."), "fp32")
    for each in configs_in(config):
        for name in [name for name in vars(each) if name.endswith("layerdrop")]:
            setattr(each, name, 0.0)  # a pipeline runs every block
        if hasattr(each, "use_cache"):
            each.use_cache = False
        if dropout is not None:
            set_dropout(each, dropout)
    with _building(), torch.device("meta"):
        kind = _architecture(config)
        config = next((x for x in configs_in(config) if type(x) is kind.config_class), config)
        module = kind._from_config(config, dtype=getattr(torch, FORMATS[dtype or own].numpy_name))
        if module._can_set_experts_implementation():  # the others branch on the routing, or copy
            module.set_experts_implementation("grouped_mm")
    return module.train()


def _architecture(config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if not (inspect.isclass(kind) and issubclass(kind, transformers.PreTrainedModel)):
            message = f"transformers {transformers.__version__} has no architecture {name!r}."
            raise ScenarioError(message, hub.KEY)
        return kind
    for heads in (getattr(modeling_auto, name) for name in _HEADS):
        if type(config) in heads:
            kinds = heads[type(config)]
            return kinds[0] if isinstance(kinds, tuple | list) else kinds
    raise ScenarioError("name its class in `architectures`.", hub.KEY)


def _inputs(module: Module, seq: int | None) -> dict[str, InputEntry]:
    config, accepted = module.config, inspect.signature(module.forward).parameters

    def length() -> int:
        if seq is None:
            raise ScenarioError(
                "this model needs a sequence length, such as seq: 1024.", "batch.seq"
            )
        return seq

    def tokens() -> InputEntry:
        text = config.get_text_config()
        most = getattr(text, "max_position_embeddings", None)
        if _learns_positions(module) and isinstance(most, int) and 0 < most < length():
            message = f"is {seq}, but the model has only {most} positions. Lower it."
            raise ScenarioError(message, "batch.seq")
        return _entry(shape=[length()], dtype="int", high=getattr(text, "vocab_size", None))

    def image() -> InputEntry:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", None) or _IMAGE_SIZE
        sides = size if isinstance(size, list | tuple) else (size, size)
        return _entry(shape=[getattr(vision, "num_channels", 3), *sides])

    main = module.main_input_name if module.main_input_name in accepted else "input_ids"
    if main == "input_ids":
        inputs = {main: tokens()}
        if "pixel_values" in accepted and "return_loss" in accepted:  # it compares the two, as CLIP
            inputs["pixel_values"] = image()
    elif main == "pixel_values":
        inputs = {main: image()}
    elif main == "input_values":
        inputs = {main: _entry(shape=[length()])}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: _entry(shape=[config.num_mel_bins, 2 * config.max_source_positions])}
    else:
        raise ScenarioError(f"is needed to describe {main!r}. Add it.", "model.inputs")
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens()
    return inputs


def _learns_positions(module: Module) -> bool:
    """Whether its text has a table of positions. In a multimodal model, that may be the image's."""
    names = (name for name, _ in module.named_parameters())
    has_table = any("pos" in name and "emb" in name and "rel" not in name for name in names)
    return has_table and not hasattr(module.config, "vision_config")


def _entry(**keys: Any) -> InputEntry:
    return InputEntry.model_validate(keys)


def _omissions(config: Any) -> Iterator[str]:
    if getattr(config, "quantization_config", None):
        yield "The model is released quantized. It is traced with its weights in `model.dtype`."
    if getattr(config.get_text_config(), "output_router_logits", False):
        yield "A traced model trains on its logits alone, without the experts' balancing loss."


def _state(module: Module, source: Any, weights: str | None) -> dict[str, Tensor]:
    if weights is None or Path(weights).is_file():
        return _buffers(module) | (read_state(module, Path(weights)) if weights else {})
    if weights == "pretrained" and not isinstance(source, str):
        raise ScenarioError("an inline config has no weights. Give a path.", "model.weights")
    folder = hub.weight_files(source if weights == "pretrained" else weights)[0].parent
    with _building("model.weights"):
        loaded, report = type(module).from_pretrained(
            folder,
            config=copy.deepcopy(module.config),
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
    if missing := sorted(set(report["missing_keys"]) & dict(module.named_parameters()).keys()):
        message = f"the checkpoint has no tensor {missing[0]}. Is it this model's?"
        raise ScenarioError(message, "model.weights")
    return named_tensors(loaded) | dict(loaded.named_parameters(remove_duplicate=False))


def _buffers(module: Module) -> dict[str, Tensor]:
    """As transformers fills them in a model that it has built on the meta device."""
    blank = {
        id(each): torch.zeros(
            each.shape, dtype=torch.float32 if each.is_floating_point() else each.dtype
        )
        for each in module.buffers()
    }
    if not blank:
        return {}
    with _building(), torch.inference_mode(False):
        filled = copy.deepcopy(module, blank)
        filled.initialize_weights()
    return dict(filled.named_buffers())

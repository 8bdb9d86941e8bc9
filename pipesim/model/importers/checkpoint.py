"""Weights from safetensors files, under our names or under Hugging Face's."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array

_KEY = "model.weights"

_GPT2_NAMES = {
    "embed": "wte",
    "embed.positions": "wpe",
    "block.{}.attention.norm": "h.{}.ln_1",
    "block.{}.attention.qkv": "h.{}.attn.c_attn",
    "block.{}.attention.output": "h.{}.attn.c_proj",
    "block.{}.ffn.norm": "h.{}.ln_2",
    "block.{}.ffn.up": "h.{}.mlp.c_fc",
    "block.{}.ffn.down": "h.{}.mlp.c_proj",
    "norm": "ln_f",
    "head": "lm_head",
}
_LLAMA_NAMES = {
    "embed": "embed_tokens",
    "block.{}.attention.norm": "layers.{}.input_layernorm",
    "block.{}.attention.q": "layers.{}.self_attn.q_proj",
    "block.{}.attention.k": "layers.{}.self_attn.k_proj",
    "block.{}.attention.v": "layers.{}.self_attn.v_proj",
    "block.{}.attention.output": "layers.{}.self_attn.o_proj",
    "block.{}.ffn.norm": "layers.{}.post_attention_layernorm",
    "block.{}.ffn.gate": "layers.{}.mlp.gate_proj",
    "block.{}.ffn.up": "layers.{}.mlp.up_proj",
    "block.{}.ffn.down": "layers.{}.mlp.down_proj",
    "norm": "norm",
    "head": "lm_head",
}
_BERT_NAMES = {
    "embed": "embeddings.word_embeddings",
    "embed.positions": "embeddings.position_embeddings",
    "embed.types": "embeddings.token_type_embeddings",
    "embed.norm": "embeddings.LayerNorm",
    "block.{}.attention.q": "encoder.layer.{}.attention.self.query",
    "block.{}.attention.k": "encoder.layer.{}.attention.self.key",
    "block.{}.attention.v": "encoder.layer.{}.attention.self.value",
    "block.{}.attention.output": "encoder.layer.{}.attention.output.dense",
    "block.{}.attention.norm": "encoder.layer.{}.attention.output.LayerNorm",
    "block.{}.ffn.up": "encoder.layer.{}.intermediate.dense",
    "block.{}.ffn.down": "encoder.layer.{}.output.dense",
    "block.{}.ffn.norm": "encoder.layer.{}.output.LayerNorm",
    "norm.dense": "cls.predictions.transform.dense",
    "norm": "cls.predictions.transform.LayerNorm",
    "head": "cls.predictions.decoder",
}
_NAMES = {"gpt2": _GPT2_NAMES, "llama": _LLAMA_NAMES, "qwen2": _LLAMA_NAMES, "bert": _BERT_NAMES}
_PREFIXES = ("", "transformer.", "model.", "bert.")
# What BERT's checkpoints may have instead.
_OTHER_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "predictions.decoder.bias": "predictions.bias",
}


def huggingface_name(family: str, name: str) -> str:
    """What transformers calls one of our weights, less the prefix of its base model."""
    module, _, kind = name.rpartition(".")
    numbers = re.findall(r"\d+", module)
    template = _NAMES[family].get(re.sub(r"\d+", "{}", module))
    return f"{template.format(*numbers)}.{kind}" if template else name


def is_stored_transposed(stored_name: str) -> bool:
    """GPT-2's Conv1D modules keep their weight as [in, out]."""
    return bool(re.search(r"\.c_\w+\.weight$", stored_name))


class Checkpoint:
    """Reads a weight at a time. The files are not looked for until the first is needed."""

    def __init__(self, graph: Graph, find_files: Callable[[], list[Path]]):
        self._graph = graph
        self._find_files = find_files

    @cached_property
    def _files_by_name(self) -> dict[str, TensorFile]:
        files = [TensorFile(path, _KEY) for path in self._find_files()]
        return {name: file for file in files for name in file.names}

    def __call__(self, name: str) -> Array:
        candidates = self._candidates(name)
        stored_name = next((each for each in candidates if each in self._files_by_name), None)
        if stored_name is None:
            some = ", ".join(list(self._files_by_name)[:5])
            message = f"the checkpoint has no tensor {' or '.join(candidates[:2])}. It has {some}"
            raise ScenarioError(f"{message}, ... Is it this model's?", _KEY)
        value = self._files_by_name[stored_name].read(stored_name)
        if stored_name != name and is_stored_transposed(stored_name):
            value = value.T
        if value.shape != (wanted := self._graph.weights[name].spec.shape):
            message = f"the checkpoint's {stored_name} is {list(value.shape)}, but the model needs"
            raise ScenarioError(f"{message} {list(wanted)}. Check the model's sizes.", _KEY)
        return value

    def _candidates(self, name: str) -> list[str]:
        if not (sizes := self._graph.transformer):
            return [name]
        # A tied table is stored once, under the name of either of its uses.
        uses = [name, "head.weight"] if name == "embed.weight" and sizes.tied else [name]
        theirs = [huggingface_name(sizes.family, use) for use in uses]
        for ending, other in _OTHER_ENDINGS.items():
            theirs += [each.replace(ending, other) for each in theirs if each.endswith(ending)]
        return [name, *(prefix + each for each in theirs for prefix in _PREFIXES)]

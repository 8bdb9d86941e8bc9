"""Megatron's arguments as words, and the other names that a log, an old script or a fork has."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipesim.frameworks.settings import JobSettings, Unknown, typed

_OTHER_NAMES = {
    # A log has the attribute's name, which is not always the flag's.
    "fp8": "fp8-format",
    "fp4": "fp4-format",
    "layernorm-epsilon": "norm-epsilon",
    "layernorm-zero-centered-gamma": "apply-layernorm-1p",
    "microbatch-group-size-per-vp-stage": "microbatch-group-size-per-virtual-pipeline-stage",
    "virtual-pipeline-model-parallel-size": "num-virtual-stages-per-pipeline-rank",
    "overlap-p2p-comm-warmup-flush": "overlap-p2p-communication-warmup-flush",
    # Older releases
    "encoder-num-layers": "num-layers",
    "encoder-seq-length": "seq-length",
    "model-parallel-size": "tensor-model-parallel-size",
    "batch-size": "micro-batch-size",
    "activations-checkpoint-method": "recompute-method",
    "activations-checkpoint-num-layers": "recompute-num-layers",
    "checkpoint-num-layers": "recompute-num-layers",
    "use-custom-fsdp": "use-megatron-fsdp",
    # Megatron-DeepSpeed, and BigScience's copy of it
    "rotary-position-embeddings-theta": "rotary-base",
    "rope-theta": "rotary-base",
    "ds-sequence-parallel-size": "context-parallel-size",
    "moe-expert-parallel-size": "expert-model-parallel-size",
    "num-key-value-heads": "num-query-groups",
    "topk": "moe-router-topk",
    "pad-vocab-size-to": "padded-vocab-size",
}
_OPPOSITES = {
    "add-bias-linear": "disable-bias-linear",
    "bias-gelu-fusion": "no-bias-gelu-fusion",
    "fp8-wgrad": "no-fp8-wgrad",
    "overlap-p2p-comm": "no-overlap-p2p-communication",
    "torch-fsdp2-reshard-after-forward": "torch-fsdp2-no-reshard-after-forward",
    "yarn-correction-range-round-to-int": "no-yarn-correction-range-round-to-int",
}
"""Attributes that a flag turns off."""
_IMPLIED: dict[str, dict[str, Any]] = {
    "use-rotary-position-embeddings": {"position-embedding-type": "rope"},
    "recompute-activations": {"recompute-granularity": "selective"},
    "moe-layer-recompute": {"recompute-granularity": "selective"},
    "checkpoint-activations": {"recompute-granularity": "full"},
    "activations-checkpoint-method": {"recompute-granularity": "full"},
    "enable-cuda-graph": {"cuda-graph-impl": "local"},
    "external-cuda-graph": {"cuda-graph-impl": "transformer_engine"},
    "fp8-e4m3": {"fp8-format": "e4m3"},
    "fp8-hybrid": {"fp8-format": "hybrid"},
    "num-key-value-heads": {"group-query-attention": True},
}
"""What a flag sets, whatever else is given."""


def spelled(settings: Mapping[str, Any]) -> list[list[str]]:
    """The words of each argument."""

    def values(found: Any) -> list[Any]:
        return [] if found is True else found if isinstance(found, list) else [found]

    return [[f"--{name}", *map(str, values(found))] for name, found in settings.items()]


def parsed(words: Sequence[str]) -> dict[str, Any]:
    """As argparse reads them: `--a=b` is `--a b`, and the last of a repeated flag wins."""
    groups: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, first = word[2:].partition("=")
            values = groups[name] = [type(word)(first)] if equals else []
        else:
            values.append(word)
    return {name: each if each[1:] else (*each, True)[0] for name, each in groups.items()}


def canonical(given: Mapping[str, Any]) -> JobSettings:
    """Under the names of today's flags, and without what is off."""
    named = {name.removeprefix("--").replace("_", "-"): each for name, each in given.items()}
    for name in _OPPOSITES.keys() & named.keys():
        named[_OPPOSITES[name]] = typed(named[name]) is False
    found = {name: each for name, each in named.items() if not _is_off(each)}
    stand_ins = {name: x for x, name in _OTHER_NAMES.items() if x in found and name not in found}
    found |= {name: found[other] for name, other in stand_ins.items()}
    for name, implied in _IMPLIED.items():
        found |= implied if name in found else {}
    settings = JobSettings(found, "--", stand_ins)
    # Megatron-DeepSpeed lists the experts of each layer, and has 1 in a dense model.
    listed = settings.listed("num-experts")
    if counts := [each for each in listed if each is True or each not in (0, 1)]:
        settings.given["num-experts"] = counts[0]
        if counts != counts[:1] * len(counts):
            settings.leave_out("num-experts", "Every expert layer has as many as the first.")
    else:
        settings.given.pop("num-experts", None)
    return settings


def _is_off(found: Any) -> bool:
    is_word = isinstance(found, str) and not isinstance(found, Unknown)
    return found is None or found is False or (is_word and found in ("None", "False", "[]", ""))

"""How Megatron's arguments deal the blocks to stages. Stage s is on rank s mod p."""

import re
from itertools import count
from typing import Any

from pipesim import limits
from pipesim.frameworks.megatron.patterns import layer_count
from pipesim.frameworks.reading import split_keys
from pipesim.frameworks.settings import JobSettings
from pipesim.partition.stages import Partition

LAYOUT = "pipeline-model-parallel-layout"
_RANKS = "pipeline-model-parallel-size"
_LETTERS = {r"embed": "E", r"block\.\d+": "t", r"mtp\.\d+": "m", r"head": "L"}
_LONGEST_LAYOUT = 4 * limits.LAYERS


def layout(partition: Partition) -> str:
    """E is the embedding, t a block, m a prediction layer, and L the head with the loss."""

    def letter(name: str) -> str:
        return next((each for key, each in _LETTERS.items() if re.fullmatch(key, name)), "")

    stages = ("".join(letter(layer.name) for layer in stage.layers) for stage in partition.stages)
    return "|".join(stages)


def read_stages(settings: JobSettings, is_deepspeed: bool) -> dict[str, Any]:
    ranks = settings.count(_RANKS, 1)
    if ranks > limits.PIPELINE_RANKS:
        raise settings.refusal(_RANKS, f"is past the limit of {limits.PIPELINE_RANKS:,}.")
    if LAYOUT in settings:
        stages = _layers_of(settings, ranks)
        chunks, split = len(stages) // ranks, split_keys(stages)
    else:
        counts = _balanced(settings, ranks) if is_deepspeed else _counts(settings, ranks)
        chunks, split = len(counts) // ranks, {"pipeline.split": counts if ranks > 1 else None}
    schedule = "interleaved-1f1b" if chunks > 1 else "1f1b"
    return {"pipeline.schedule": schedule, "pipeline.chunks": chunks, **split}


def _expanded(settings: JobSettings) -> str:
    """`(...)*n` and `x*n` repeat, and commas are for the eye."""
    added = 0

    def repeated(match: re.Match[str]) -> str:
        nonlocal added
        if (added := added + len(match[1]) * int(match[2])) > _LONGEST_LAYOUT:
            raise settings.refusal(LAYOUT, f"repeats {match[1][:20]!r} too often.")
        return match[1] * int(match[2])

    text = re.sub(r"[,\s]", "", str(settings[LAYOUT]))
    for repeat in (r"\(([^()]+)\)\*(\d{1,9})", r"(.)\*(\d{1,9})"):
        text = re.sub(repeat, repeated, text)
    return text


def _layers_of(settings: JobSettings, ranks: int) -> list[list[str]]:
    text, layers = _expanded(settings), layer_count(settings)
    predictors = settings.count("mtp-num-layers", 0, least=0)
    if not re.fullmatch(
        rf"Et{{{layers}}}m{{{min(predictors, len(text))}}}L", text.replace("|", "")
    ):
        wanted = f"E, {layers} of t, {predictors} of m and L"
        raise settings.refusal(LAYOUT, f"must have {wanted}, in that order, with | between stages.")
    if "" in (words := text.split("|")):
        raise settings.refusal(LAYOUT, "has a stage with no layer, which pipesim cannot lay out.")
    if len(words) % ranks:
        raise settings.refusal(
            LAYOUT, f"has {len(words)} stages, which {ranks} ranks cannot share."
        )
    blocks, modules = count(), count()

    def names(letter: str) -> list[str]:
        if letter == "t":
            return [f"block.{next(blocks)}"]
        if letter == "m":
            return ["norm"] * ((index := next(modules)) == 0) + [f"mtp.{index}"]
        heads = ["head", *(f"mtp.{index}.head" for index in range(predictors))]
        return ["embed"] if letter == "E" else ["norm"] * (not predictors) + heads

    return [[name for letter in word for name in names(letter)] for word in words]


def _counts(settings: JobSettings, ranks: int) -> list[int]:
    ends = [
        bool(settings.get(f"account-for-{end}-in-pipeline-split")) for end in ("embedding", "loss")
    ]
    if settings.get("standalone-embedding-stage") and ranks > 1:
        return [0, *[_share(settings, layer_count(settings), ranks - 1, _RANKS)] * (ranks - 1)]
    if ranks == 1:
        return [layer_count(settings)]
    stated = {
        rank: settings.count(name)
        for rank, end in ((0, "first"), (ranks - 1, "last"))
        if (name := f"decoder-{end}-pipeline-num-layers") in settings
    }
    rest = layer_count(settings) + sum(ends) - sum(stated.values())
    share = _share(settings, rest, ranks - len(stated), _RANKS)
    chunks = settings.count(name := "num-virtual-stages-per-pipeline-rank", 1)
    if (by_size := "num-layers-per-virtual-pipeline-stage") in settings:
        chunks = _share(settings, share, settings.count(name := by_size), name)
    each = [_share(settings, stated.get(rank, share), chunks, name) for rank in range(ranks)]
    counts = each * chunks
    return [counts[0] - ends[0], *counts[1:-1], counts[-1] - ends[1]]


def _share(settings: JobSettings, blocks: int, parts: int, name: str) -> int:
    if blocks < parts or (blocks % parts if parts else blocks):
        message = f"leaves {blocks} layers to be divided by {parts}, which Megatron refuses."
        raise settings.refusal(name, message)
    return blocks // parts if parts else 0


def _balanced(settings: JobSettings, ranks: int) -> list[int]:
    """DeepSpeed's engine gives the earlier stages the remainder. BigScience's copy can count the
    embedding and the head as blocks."""
    ends = int("embed" in str(settings.get("pp-partition-method")))
    share, remainder = divmod(layer_count(settings) + 2 * ends, ranks)
    counts = [share + (rank < remainder) for rank in range(ranks)]
    counts[0] -= ends
    counts[-1] -= ends
    return counts

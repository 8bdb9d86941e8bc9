"""What the batches of a run did not have, so that a pass says nothing of it."""

from collections import Counter

from pipesim.numerics.generation.requests import windowed_attentions
from pipesim.parity.diagnosis.causes import Cause
from pipesim.parity.generation.trial import GenerationTrial


def unexercised(trial: GenerationTrial) -> list[str]:
    setup, batches = trial.setup, trial.batches
    segments = [each for batch in batches for each in batch.segments]
    prompt_tokens = [len(prompt) for prompt in trial.prompts]
    prefills = [
        {x.tokens > 1 or x.start < prompt_tokens[x.request] for x in batch.segments}
        for batch in batches
    ]
    starts = Counter(each.request for each in segments if each.start == 0)
    reach = max((op.window or op.chunk for op in windowed_attentions(setup)), default=0)
    overlaps = any(batch.returned < index for index, batch in enumerate(batches))
    has = {
        "decoding": any(False in kinds for kinds in prefills),
        "chunked prefill": not all(each.samples for each in segments),
        "mixed batches": any(len(kinds) > 1 for kinds in prefills),
        "preemption": max(starts.values()) > 1,
        "the attention window": max(each.end for each in segments) > reach,
        Cause.TIE_INIT_DIFFERS.value: any(len(tie.devices) > 1 for tie in setup.partition.ties),
        Cause.TRANSFER_CORRUPTED.value: overlaps and bool(setup.partition.edges),
    }
    return [name for name, is_there in has.items() if not is_there]

"""The requests of a scenario: their lengths, and when they are sent."""

from typing import NamedTuple

import numpy as np

from pipesim.scenario.serving import Serving


class RequestStream(NamedTuple):
    prompt_tokens: list[int]
    output_tokens: list[int]
    sent_s: list[float]
    """For the first so many. Each of the rest is sent when an earlier one has been answered."""


def workload_of(serving: Serving, seed: int) -> RequestStream:
    """The lengths do not depend on the kind of load, so that loads can be compared."""
    count, random = serving.request_count, np.random.default_rng(seed)
    prompts, outputs = (
        random.integers(lengths.start, lengths.stop, count).tolist()
        for lengths in map(serving.lengths_around, (serving.prompt_tokens, serving.output_tokens))
    )
    if not serving.rate:
        return RequestStream(prompts, outputs, [0.0] * min(serving.concurrency or count, count))
    gaps = random.exponential(size=count)
    # As in the engines' own benchmarks, the gaps are scaled so that their mean is exact.
    sent_s = (gaps.cumsum() - gaps[0]) / (gaps[1:].mean() if count > 1 else 1) / serving.rate
    return RequestStream(prompts, outputs, sent_s.tolist())

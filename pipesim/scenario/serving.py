"""The `serving` section: the requests that a language model answers, and the engine's limits."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pipesim import limits
from pipesim.formats import FloatName
from pipesim.scenario.fields import Choice, Count, Portion, Positive, Section, Share

_REQUESTS = 1000
_REQUESTS_PER_CLIENT = 10


class Serving(Section):
    """Generation with a KV cache and continuous batching, instead of `training` and batch sizes."""

    prompt_tokens: Count | None = Field(
        None, description="In a request, on average. Default: a row's length in `batch.data`."
    )
    output_tokens: Count = Field(description="Generated for a request, on average.")
    requests: Count | None = Field(
        None,
        le=limits.REQUESTS,
        description="Default: the rows of `batch.data`, else ten for each client, else 1,000.",
    )
    concurrency: Count | None = Field(
        None, description="Clients, each of which sends a request when its last one is answered."
    )
    rate: Annotated[Positive, Field(ge=1e-4)] | None = Field(
        None,
        description="Requests a second, at random times (Poisson). With neither this nor "
        "`concurrency`, all arrive at once.",
    )
    length_spread: Share = Field(
        0.0, description="Lengths are uniform within this share of their mean."
    )
    max_batch_tokens: Count | None = Field(
        None, description="The token budget of one batch. Default: the engine's."
    )
    max_batch_requests: Count | None = Field(
        None, description="The engine's limit on running requests. Default: the engine's."
    )
    memory_share: Portion | None = Field(
        None, description="The engine's setting that sizes the KV cache. Default: the engine's."
    )
    kv_dtype: Choice[Literal["fp8", FloatName]] | None = Field(
        None, description="The cache's format, for time and memory. Default: `model.dtype`."
    )

    @model_validator(mode="after")
    def _has_one_kind_of_load(self) -> Self:
        if self.concurrency and self.rate:
            raise ValueError("`concurrency` and `rate` are two kinds of load. Remove one of them.")
        return self

    @property
    def request_count(self) -> int:
        by_client = self.concurrency and _REQUESTS_PER_CLIENT * self.concurrency
        return self.requests or min(by_client or _REQUESTS, limits.REQUESTS)

    def lengths_around(self, mean: int | None) -> range:
        """Those that a prompt or an output of this mean length may have."""
        assert mean
        reach = int(mean * self.length_spread)
        return range(mean - reach, mean + reach + 1)

    @property
    def longest_tokens(self) -> int:
        """The most that a request may bring into the cache. Its last token is never fed back."""
        prompts, outputs = map(self.lengths_around, (self.prompt_tokens, self.output_tokens))
        return prompts[-1] + outputs[-1] - 1

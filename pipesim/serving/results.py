"""What a serving run answers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from pipesim.cost.breakdown import OpEstimate
from pipesim.results import PYTHON_ONLY
from pipesim.serving.deployment import Deployment
from pipesim.serving.history import History
from pipesim.simulation.estimate import DeviceEstimate, Estimate
from pipesim.simulation.idle import Idle, Step

_MEMORY_MARGIN = 0.03
"""An engine's own buffers and graphs are known no better."""


@dataclass(frozen=True)
class ServingStage:
    """Sizes are for each of the stage's devices."""

    layers: list[str]
    weights_bytes: int
    cache_bytes: int
    """The pool that the engine allocates."""
    peak_cache_bytes: int
    """The most of it that requests hold at once."""
    utilisation: float | None
    """The share of the run in which it has a batch."""


@dataclass(kw_only=True)
class ServingEstimate:
    """If the model or a request does not fit, nothing runs, and only the sizes have values."""

    output_tokens_per_s: float | None = None
    """Of all devices, from the first request to the last token."""
    requests_per_s: float | None = None
    ttft_s: float | None = None
    """The time to the first token: its mean over the requests, and then its percentiles."""
    ttft_p50_s: float | None = None
    ttft_p90_s: float | None = None
    ttft_p99_s: float | None = None
    tpot_s: float | None = None
    """The same for each request's mean time for a later token."""
    tpot_p50_s: float | None = None
    tpot_p90_s: float | None = None
    tpot_p99_s: float | None = None
    duration_s: float | None = None
    batches: int = 0
    peak_running: int = 0
    peak_waiting: int = 0
    preemptions: int = 0
    sustained: bool | None = None
    """With a `rate`: whether the system keeps up with it."""
    max_requests_per_s: float | None = None
    """What it answers while requests queue. Simulated only if the `rate` might be more."""
    cost_per_million_tokens: float | None = None
    """Of output, at `hardware.price_per_hour`."""
    limiting_stage: int | None = None
    """The busiest."""
    cache_tokens: int
    """What the pool holds, in requests of the greatest length."""
    cache_limiting_stage: int
    """The one with the least room, which sizes the pool of all."""
    stages: list[ServingStage] = field(repr=False)


@dataclass(kw_only=True)
class ServingDevice(DeviceEstimate):
    derived: ClassVar[tuple[str, ...]] = ()

    @property
    def idle(self) -> Idle:
        raise AttributeError("a device of a serving run has no account of idle time, only `busy_s`")

    @property
    def memory(self) -> None:
        """The run's history has the cache's use over time."""


@dataclass(kw_only=True)
class Served(Estimate):
    """An estimate in which a step is a batch's trip through the stages, and a sample a request."""

    serving: ServingEstimate
    deployment: Deployment = field(metadata=PYTHON_ONLY, repr=False)
    history: History | None = field(metadata=PYTHON_ONLY, repr=False)

    @property
    def fit_is_close(self) -> bool:
        """A full cache only makes requests wait, so what counts is the room for one request."""
        deployment = self.deployment
        memory = deployment.memory[deployment.tightest]
        spare_bytes = memory.room_bytes - deployment.request_bytes(deployment.tightest)
        return abs(spare_bytes) <= _MEMORY_MARGIN * memory.usable_bytes

    @cached_property
    def critical_path(self) -> list[Step]:
        return []

    @cached_property
    def by_op(self) -> list[OpEstimate]:
        """Of the run's mean batch of decodes."""
        from pipesim.serving.breakdown import by_op

        return by_op(self.deployment, self.history)

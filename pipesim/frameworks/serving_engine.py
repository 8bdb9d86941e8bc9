"""What an inference engine answers, beyond what any framework does."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

from pipesim.cost.profiles import Profile
from pipesim.frameworks.base import Framework, Refusal
from pipesim.frameworks.generic import borrowed_kernels
from pipesim.hardware.cluster import devices_of
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph

GIB = 2**30


class Rules(NamedTuple):
    """All that one engine's scheduler does differently from another's."""

    block_tokens: int
    """In one page of the KV cache."""
    reserved_output: int
    """How many of a request's output tokens have their blocks set aside at admission."""
    mixes_phases: bool
    """Whether prompts join a batch of decodes. Otherwise they run first, and decoding waits."""
    cuts_to_fit: bool
    """Whether a batch's last prompt is cut to fill the budget. A first one always is."""
    chunks_follow: bool
    """Whether a prompt's next chunk may enter the pipeline while the one before is in it."""
    request_limit: Literal["shared", "divided", "each"]
    """Whether the batches in flight share `max_batch_requests` freely, have equal parts of it, or
    may each have that many."""
    victim: Literal["last admitted", "least output"] = "last admitted"
    """Who is preempted when a request gets no block. The last admitted is sought among all running
    requests, and the one with least output in that request's batch."""

    def reserved_tokens(self, known: int, final: int) -> int:
        """At admission, for a request that has so many tokens now, and so many when it ends."""
        return min(known + self.reserved_output, final)


class HostLoop(NamedTuple):
    """Where an engine schedules a batch, builds its inputs and takes in its tokens."""

    on_every_stage: bool
    """Whether each stage's process does all that again. Otherwise it counts on the last stage."""
    overlap: Literal["never", "single stage", "last stage"]
    """Where the host prepares a batch while the one before it runs."""
    scans_all_requests: bool = False
    """Whether each turn also walks over the requests of the other batches in flight."""


class ServingEngine(Framework):
    rules: ClassVar[Rules]
    host_loop: ClassVar[HostLoop]
    graph_tokens: ClassVar[int] = 0
    """The largest batch with prompts that has a CUDA graph. Those of decodes alone all have one."""
    deals_stages_in_order = True

    def runtime_defaults(self, job: Job) -> dict[str, Any]:
        return super().runtime_defaults(job) | {"cuda_graphs": bool(job.stated.serving)}

    def defaults_for(self, job: Job) -> dict[str, Any]:
        return self.serving_defaults(job, devices_of(job.hardware)[0])

    def serving_defaults(self, job: Job, device: Device) -> dict[str, Any]:
        """`max_batch_tokens`, `max_batch_requests` and `memory_share`."""
        raise NotImplementedError

    def cache_bytes(self, share: float, device: Device, weights: int, activations: int) -> float:
        """What `memory_share` leaves for the KV cache, beside so many bytes of each."""
        raise NotImplementedError

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return borrowed_kernels(job, graph, device)

    def schedule_limits(self, *_: Any, **__: Any) -> Iterator[Refusal]:
        """It has no schedule: its batches are made as requests come."""
        return iter(())

    def parallelism_limits(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        if not job.stated.serving:
            reason = "it only generates text. Give the scenario a `serving` section"
            yield Refusal("runtime.framework", reason)
        yield from super().parallelism_limits(job, graph)


def with_extra_blocks(blocks: int, stages: int, last_favoured: int) -> list[int] | None:
    """Equal shares. The remainder goes, one each, to that stage and those just before it."""
    share, remainder = divmod(blocks, stages)
    favoured = range(last_favoured, last_favoured - remainder, -1)
    return [share + (stage in favoured) for stage in range(stages)] if share else None

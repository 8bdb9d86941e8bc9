"""The faults that can be planted in a scenario, and what each needs in order to show."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pipesim.job import Job
from pipesim.model.recompute import Recompute
from pipesim.numerics.data import Feed
from pipesim.numerics.passes import plan_layers
from pipesim.parity.diagnosis.causes import Cause
from pipesim.parity.result import Parity
from pipesim.parity.simulated.observer import shared_on_a_device
from pipesim.scenario.runtime import Runtime
from pipesim.simulation.resume import before_resume
from pipesim.simulation.setup import Setup


class Fault(NamedTuple):
    cause: Cause
    switch: str
    value: Any
    needs: str
    """What a scenario must have for the fault to change anything."""

    @property
    def setting(self) -> str:
        """As a scenario file has it."""
        return f"{self.switch}: {str(self.value).lower()}"


_COPIES = "a trained tie with copies on several devices"
_SEVERAL = "several micro-batches"
_SHARED = "several micro-batches, and a trained tie between two stages of one device"
_CLIPPED = "`clip_grad_norm` and devices that hold different weights"
_CLIPPED_COPIES = f"`clip_grad_norm` and {_COPIES}"
_UNEVEN = "micro-batches with different counts of targets, as `batch.padding` gives"
_CHAINED = "several micro-batches, and a gradient that passes between stages"
_REDRAWN = "dropout in a part that `training.recompute` runs again"
_ANY_COPIES = "a tie with copies on several devices"
_THREE = "a trained tie on three devices"
_BETWEEN = "a trained tie with a copy between the first and the last pipeline rank"
_SKIP = "a tensor that skips a stage on its way to another device"
_OVERFLOW = "fp16 training, on devices that hold different weights"
_REORDERED = "two devices that send and receive in different orders"
_TWO_ORDERS = "two trained ties that their devices use in different orders"
_REPLICATED = "`parallel.sequence` on several tensor ranks, and a norm that trains"
_ROUNDS = "several `batch.rounds`, each of several micro-batches"
_UNEVEN_SHARDS = "context ranks with different counts of targets, as `batch.padding` gives"
_EMPTY = "a micro-batch whose targets are all masked out"
_RESUMED = f"`training.resume` with AdamW, into a layout with {_COPIES}"
_SPREAD = "`parallel.expert` above 1, and experts that train"
_BALANCED = "`training.aux_loss` and several micro-batches"
_OVERLAPPED_SEND = "a send beside compute: `overlap: true` and, under Megatron, interleaving"

COMMON_FAULTS = (
    Fault(Cause.TIE_INIT_DIFFERS, "tie_init", "independent", _ANY_COPIES),
    Fault(Cause.TIE_NOT_REDUCED, "tie_gradient", "none", _COPIES),
    Fault(Cause.TIE_AVERAGED, "tie_gradient", "mean", _COPIES),
    Fault(Cause.TIE_SCALED_TWICE, "scale_grads", True, _SHARED),
    Fault(Cause.TIE_TWICE_IN_NORM, "tie_norm", "per-copy", _CLIPPED_COPIES),
    Fault(Cause.MEAN_OF_MEANS, "loss_scaling", "mean-of-means", _UNEVEN),
    Fault(Cause.LOSS_NOT_SCALED, "loss_scaling", "none", _SEVERAL),
    Fault(Cause.LOSS_SCALED_PER_STAGE, "loss_scaling", "every-stage", _CHAINED),
    Fault(Cause.CLIP_NORM_PER_STAGE, "clip_norm", "per-stage", _CLIPPED),
    Fault(Cause.RECOMPUTE_RNG_DIFFERS, "recompute_rng", "fresh", _REDRAWN),
)
FAULTS = (
    *COMMON_FAULTS,
    Fault(Cause.TIE_INIT_DIFFERS, "tie_init", "unloaded", _ANY_COPIES),
    Fault(Cause.TIE_NOT_REDUCED, "tie_group", "ends", _BETWEEN),
    Fault(Cause.TIE_NOT_REDUCED, "tie_group", "pairs", _THREE),
    Fault(Cause.CLIP_NORM_PER_STAGE, "clip_norm", "first-stage", _CLIPPED),
    Fault(Cause.TIE_OPTIMIZER_DIFFERS, "tie_optimizer", "different", _COPIES),
    Fault(Cause.REPLICA_NOT_REDUCED, "replica_gradient", "none", _REPLICATED),
    Fault(Cause.WEIGHTS_NOT_REFRESHED, "weight_refresh", "never", "an update above rounding"),
    Fault(Cause.OVERFLOW_DECIDED_LOCALLY, "overflow_check", "local", _OVERFLOW),
    Fault(Cause.TENSOR_NOT_SENT, "skip_tensors", "dropped", _SKIP),
    Fault(Cause.MESSAGES_MISMATCHED, "message_matching", "order", _REORDERED),
    Fault(Cause.TRANSFER_CORRUPTED, "send_buffer", "freed", _OVERLAPPED_SEND),
    Fault(Cause.SAMPLES_REWEIGHTED, "scale_grads", True, _ROUNDS),
    Fault(Cause.MEAN_OF_MEANS, "context_loss", "per-shard", _UNEVEN_SHARDS),
    Fault(Cause.NOT_FINITE, "empty_loss", "nan", _EMPTY),
    Fault(Cause.OPTIMIZER_STATE_DIFFERS, "resume_state", "by-local-name", _RESUMED),
    Fault(Cause.EXPERT_SCALED, "expert_gradient", "local", _SPREAD),
    Fault(Cause.AUX_LOSS_SCALED, "aux_loss_scaling", "per-micro-batch", _BALANCED),
)
HANGING_FAULTS = (Fault(Cause.UNKNOWN, "tie_order", "per-rank", _TWO_ORDERS),)
"""These end in a deadlock, not in a verdict, so `--strength` does not plant them."""
_IN_SERVING = {
    "tie_init": _ANY_COPIES,
    "send_buffer": "two batches in flight at once, on several stages, and `overlap: true`",
}
"""The switches that can show in generation, and what each needs there."""
_IN_INFERENCE_TOO = ("tie_init", "skip_tensors", "message_matching", "send_buffer")


def unexercised(setup: Setup, feed: Feed) -> list[str]:
    """The common causes that could not have shown."""
    present = set(_needs_met(setup, feed))
    if earlier := before_resume(setup):
        present.update(_needs_met(earlier, feed))
    possible = (fault for fault in COMMON_FAULTS if _applies(setup.job, fault))
    return [fault.cause.value for fault in possible if fault.needs not in present]


def _needs_met(setup: Setup, feed: Feed) -> Iterator[str]:
    job, partition, graph = setup.job, setup.partition, setup.graph
    assert graph
    copied = {tie.weight for tie in partition.copied_ties}
    if copied:
        yield _ANY_COPIES
    if not (training := job.training):
        return
    trained, several = graph.needs_gradient, job.step_micro_batches > 1
    clips = training.clip_grad_norm is not None
    held = [trained.intersection(names) for names in partition.weights_on]
    recomputed = [
        node.op
        for plan in plan_layers(graph, Recompute.of(training)).values()
        for node in plan.recomputed
        if graph.is_trained(plan.layer)
    ]
    conditions = {
        _COPIES: copied & trained,
        _SEVERAL: several,
        _SHARED: job.micro_batches > 1 and shared_on_a_device(partition) & trained,
        _CLIPPED: clips and any(each != held[0] for each in held),
        _CLIPPED_COPIES: clips and copied & trained,
        _UNEVEN: any(feed.is_uneven(feed.batch(step)) for step in range(training.steps)),
        _CHAINED: several and any(edge.has_gradient for edge in partition.edges),
        _REDRAWN: any(op.is_random for op in recomputed),
    }
    yield from (need for need, holds in conditions.items() if holds)


def chosen(setup: Setup) -> list[Fault]:
    """The wrong values in `runtime` that are the user's own.

    They are told from the framework's by value, since a saved scenario may state those too.
    """
    job, runtime = setup.job, setup.job.runtime
    unstated = job.changed(runtime=Runtime.model_validate({"framework": runtime.framework}))
    usual = unstated.runtime.model_copy(update=job.framework.usual_switches)
    return [
        fault
        for fault in (*FAULTS, *HANGING_FAULTS)
        if getattr(runtime, fault.switch) == fault.value != getattr(usual, fault.switch)
        and not _has_another_name(fault, job)
    ]


def _has_another_name(fault: Fault, job: Job) -> bool:
    """Over several rounds `scale_grads` reweights samples, which hides what it does to a tie."""
    return fault.needs == (_SHARED if job.batch.rounds > 1 else _ROUNDS)


def doubt_pass(result: Parity, setup: Setup) -> None:
    """A pass is not earned while a fault that is known to be there has had no chance to show.

    This reads the switches, but only once the run and the diagnosis are over.
    """
    hidden = chosen(setup)
    reasons = [_why_hidden(setup, fault) for fault in hidden]
    if not hidden:
        reasons = [
            f"Each {part} is averaged over its own targets. Their counts are equal in the steps "
            "that were run, but not in later ones. Raise `training.steps`."
            for part in _uneven_later(result, setup)
        ]
    if reasons:
        result.verdict, result.message = "inconclusive", " ".join(reasons)
    causes = [fault.cause.value for fault in hidden if fault in FAULTS]
    result.unexercised = list(dict.fromkeys(result.unexercised + causes))


def _uneven_later(result: Parity, setup: Setup) -> Iterator[str]:
    """The parts of a step that each take their own mean, and that a longer run makes uneven."""
    job, graph = setup.job, setup.graph
    assert graph
    feed = partial(Feed, job, graph, np.dtype(np.float32))
    was_even = Cause.MEAN_OF_MEANS in result.unexercised
    if job.runtime.loss_scaling == "mean-of-means" and was_even and feed().is_ever_uneven:
        yield "micro-batch"
    if job.runtime.context_loss == "per-shard" and feed().ever_has_uneven_shards:
        yield "context shard"


def _applies(job: Job, fault: Fault) -> bool:
    return job.trains or fault.switch in (_IN_SERVING if job.serving else _IN_INFERENCE_TOO)


def needed_in(job: Job, fault: Fault) -> str:
    """What the job lacks, if the fault does not show in it."""
    if not _applies(job, fault):
        return f"`training`, and {fault.needs}"
    return _IN_SERVING[fault.switch] if job.serving else fault.needs


def _why_hidden(setup: Setup, fault: Fault) -> str:
    needs = needed_in(setup.job, fault)
    return (
        f"`{fault.setting}` is wrong, but changed nothing in this run. To show, it takes {needs}."
    )


def applicable(setup: Setup) -> list[Fault]:
    """The faults that could be made in a model of this kind."""
    job, has_experts = setup.job, setup.graph and setup.graph.expert_weights
    is_possible = {
        _SPREAD: has_experts,
        _BALANCED: has_experts,
        _REPLICATED: job.parallel.tensor > 1,
        _UNEVEN_SHARDS: job.parallel.context > 1,
        _RESUMED: job.training and job.training.resume,
        _EMPTY: job.batch.padding or job.batch.data,
    }
    return [
        fault
        for fault in FAULTS
        if _applies(job, fault)
        and is_possible.get(fault.needs, True)
        and (setup.partition.ties or not fault.cause.startswith("tie-"))
        and not _has_another_name(fault, job)
    ]


def with_only(job: Job, fault: Fault) -> Job:
    """The job with this one fault, whichever others its runtime had."""
    right = {each.switch: Runtime.model_fields[each.switch].default for each in FAULTS}
    return job.changed(runtime=right | {fault.switch: fault.value})


def planted(setup: Setup, fault: Fault) -> Setup:
    layout = replace(setup.layout, job=with_only(setup.job, fault))
    return replace(setup, layout=layout, program=layout.program_for(setup.schedule))

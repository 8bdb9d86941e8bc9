"""The phases around the schedule: what each device does before the first step and after each."""

from collections.abc import Iterable

from pipesim.formats import FORMATS
from pipesim.job import Job
from pipesim.partition.stages import Partition, TiedWeight
from pipesim.program.costs import Phase, PhaseKind
from pipesim.scenario.runtime import Runtime
from pipesim.schedule.actions import Kind, Schedule

PhasesByDevice = list[list[Phase]]


def opening_phases(job: Job, partition: Partition) -> PhasesByDevice:
    """Once, before the first step, the owner of each tied weight sends it to the other holders."""
    ties = partition.copied_ties if job.runtime.tie_init == "broadcast" else []
    phases = [Phase("broadcast", *group) for group in _by_holders(ties)]
    return _by_device(partition, phases)


def step_phases(job: Job, partition: Partition, schedule: Schedule) -> PhasesByDevice:
    """Loading, which comes before the schedule, and then those that follow it."""
    costs = job.model.costs
    measured: list[PhaseKind] = ["load"] if job.variation.stall or (costs and costs.load) else []
    measured += ["update"] if costs and costs.update else []
    return [
        [Phase(kind, (device,)) for kind in measured] + closing
        for device, closing in enumerate(closing_phases(job, partition, schedule))
    ]


def closing_phases(job: Job, partition: Partition, schedule: Schedule) -> PhasesByDevice:
    training, runtime, graph = job.training, job.runtime, partition.graph
    if graph is None or training is None or schedule.has(Kind.UPDATE):
        return _by_device(partition, [])
    devices = range(partition.devices)

    def on_each(kind: PhaseKind) -> list[Phase]:
        return [Phase(kind, (device,)) for device in devices]

    replicates_experts = bool(graph.expert_weights) and job.expert_replicas > 1
    reduces = job.weight_replicas > 1 or replicates_experts
    data = _by_device(partition, on_each("reduce_data") if reduces else [])
    trained = [tie for tie in partition.copied_ties if tie.weight in graph.needs_gradient]
    ties = _tie_reductions(runtime, partition, trained)
    first, second = (ties, data) if job.framework.reduces_ties_first else (data, ties)

    # The flag that says whether an fp16 gradient has overflowed travels with the norm.
    scopes: list[str] = [runtime.clip_norm] if training.clip_grad_norm else []
    scopes += [runtime.overflow_check] if FORMATS[job.dtype].needs_loss_scale else []
    phases = []
    if scopes:
        is_shared = "global" in scopes or "first-stage" in scopes
        phases += [Phase("norm", tuple(devices))] if is_shared else on_each("norm")
    phases += on_each("update")
    if (job.zero_ranks > 1 or replicates_experts) and job.zero_stage in (1, 2):
        phases += on_each("gather_weights")
    last = _by_device(partition, phases)
    return [first[device] + second[device] + last[device] for device in devices]


def _by_holders(ties: Iterable[TiedWeight]) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
    """Weights with the same holders go together."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for tie in ties:
        groups.setdefault(tie.devices, []).append(tie.weight)
    return [(devices, tuple(weights)) for devices, weights in groups.items()]


def _tie_reductions(
    runtime: Runtime, partition: Partition, ties: list[TiedWeight]
) -> PhasesByDevice:
    if runtime.tie_gradient == "none":
        return _by_device(partition, [])
    is_agreed = runtime.tie_order == "agreed"
    groups = _by_holders(ties) if is_agreed else [(tie.devices, (tie.weight,)) for tie in ties]
    phases = [
        Phase("reduce_tie", members, weights)
        for holders, weights in groups
        for members in _reduction_groups(runtime, holders, partition.devices)
    ]
    by_device = _by_device(partition, phases)
    if not is_agreed:
        for own, held in zip(by_device, partition.weights_on, strict=True):
            own[:] = [phase for name in held for phase in own if phase.weights == (name,)]
    return by_device


def _reduction_groups(
    runtime: Runtime, holders: tuple[int, ...], ranks: int
) -> list[tuple[int, ...]]:
    if runtime.tie_group == "all":
        return [holders]
    if runtime.tie_group == "pairs":
        return [(holders[0], other) for other in holders[1:]]
    ends = (0, ranks - 1)
    return [ends] if (holders[0], holders[-1]) == ends else []


def _by_device(partition: Partition, phases: Iterable[Phase]) -> PhasesByDevice:
    by_device: PhasesByDevice = [[] for _ in range(partition.devices)]
    for phase in phases:
        for device in phase.devices:
            by_device[device].append(phase)
    return by_device

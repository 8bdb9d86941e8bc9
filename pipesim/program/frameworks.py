"""What each framework would refuse to run, and what its user must add for ties to be right.

`estimate` simulates such a layout anyway and warns, `plan` passes over it, and `export` refuses it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self, get_args

from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition, Placement
from pipesim.scenario.layout import SCHEDULE_NAMES
from pipesim.scenario.runtime import Traffic

TITLES = {
    "pytorch": "PyTorch",
    "megatron": "Megatron-core",
    "deepspeed": "DeepSpeed",
    "paddle": "Paddle",
    "poptorch": "PopTorch",
    "popart": "PopART",
}
_WRITTEN = "written"
_SCHEDULES = {
    # PyTorch runs zb-h1 and auto from an exported file.
    "pytorch": {*SCHEDULE_NAMES, _WRITTEN} - {"dualpipe", "lockstep", "pipedream"},
    "megatron": {"1f1b", "interleaved-1f1b"},
    "deepspeed": {"1f1b"},
    "paddle": {"gpipe", "1f1b", "interleaved-1f1b"},
    "poptorch": {"lockstep"},
    "popart": {"lockstep"},
}
_ON_IPUS = ("poptorch", "popart")
_DEALING_IN_ORDER = ("megatron", "deepspeed")


class Limit(NamedTuple):
    """One reason why a framework cannot run a scenario."""

    key: str
    reason: str

    def sentence(self, framework: str) -> str:
        return f"{TITLES[framework]} would refuse this: {self.reason}."


class Ties(NamedTuple):
    """Where the uses of a model's shared weights are."""

    most_holders: int = 1
    """The largest number of devices that hold one weight."""
    share_a_device: bool = False
    """Whether two stages of one device use the same weight."""

    @classmethod
    def of(cls, partition: Partition) -> Self:
        share_a_device = any(
            sum(len(partition.weights_of[stage]) for stage in stages) > len(weights)
            for stages, weights in zip(partition.stages_on, partition.weights_on, strict=True)
        )
        return cls(max((len(tie.devices) for tie in partition.ties), default=1), share_a_device)


def limits(job: Job, partition: Partition) -> Iterator[Limit]:
    """Every limit that a completed scenario breaks."""
    if job.runtime.framework == "generic":
        return
    yield from schedule_limits(job, partition.placement)
    yield from placement_limits(job, partition.placement, Ties.of(partition))
    yield from parallelism_limits(job, partition.graph)
    yield from _split_limits(job, partition)


def framework_warnings(job: Job, partition: Partition) -> list[str]:
    return [each.sentence(job.runtime.framework) for each in limits(job, partition)]


def overlap_choices(job: Job, interleaves: bool) -> dict[Traffic, tuple[bool, ...]]:
    """For each kind of traffic that the job has, whether the framework can overlap it, or not."""
    parallel, always, never, either = job.parallel, (True,), (False,), (False, True)
    choices: dict[Traffic, tuple[bool, ...]] = dict.fromkeys(get_args(Traffic), either)
    match job.runtime.framework:
        case "megatron":
            choices["tensor"] = either if parallel.sequence else never
            # Two ranks can tell their transfers apart only if they overlap.
            interleaved = either if job.pipeline_ranks > 2 else always
            choices["pipeline"] = interleaved if interleaves else never
        case "deepspeed":
            data = either if parallel.zero > 1 else never
            choices = {"tensor": never, "data": data, "pipeline": never}
        case "pytorch":
            data = always if parallel.zero > 1 else either
            choices = {"tensor": never, "data": data, "pipeline": always}
    degrees = {"tensor": parallel.tensor, "data": job.replicas, "pipeline": job.pipeline_ranks}
    return {traffic: each for traffic, each in choices.items() if degrees[traffic] > 1}


def parallelism_limits(job: Job, graph: Graph | None) -> Iterator[Limit]:
    """Those that hold whatever the schedule and the split."""
    framework, parallel, training = job.runtime.framework, job.parallel, job.training
    zero = parallel.zero
    if zero > 1 and job.pipeline_ranks > 1 and framework in _DEALING_IN_ORDER:
        reason = f"it does not combine ZeRO-{zero} with a pipeline. Use `parallel.zero: 1`"
        yield Limit("parallel.zero", reason)
    uses_sgd = training is not None and training.optimizer == "sgd"
    if framework == "megatron" and uses_sgd and zero and job.replicas > 1:
        reason = "its distributed optimizer takes Adam, not SGD. Use adamw, or `parallel.zero: 0`"
        yield Limit("parallel.zero", reason)
    if framework == "deepspeed" and parallel.sequence and parallel.tensor > 1:
        reason = "it has no sequence parallelism over the tensor group. Remove `parallel.sequence`"
        yield Limit("parallel.sequence", reason)
    kv_heads = graph and graph.transformer and graph.transformer.kv_heads
    if framework in ("pytorch", "deepspeed") and kv_heads and kv_heads % parallel.tensor:
        reason = f"it cannot split {kv_heads} key heads {parallel.tensor} ways. Use fewer"
        yield Limit("parallel.tensor", reason)
    yield from _overlap_limits(job, ("tensor", "data"), interleaves=False)


def placement_limits(job: Job, placement: Placement, ties: Ties) -> Iterator[Limit]:
    framework, ranks = job.runtime.framework, job.pipeline_ranks
    in_order = [stage % ranks for stage in range(len(placement))]
    if framework in _DEALING_IN_ORDER and [each[0] for each in placement] != in_order:
        reason = "it deals its stages to the ranks in order. Leave the devices out"
        yield Limit("pipeline.placement", reason)
    if framework in _ON_IPUS and ties.most_holders > 1:
        reason = "it cannot copy a weight between IPUs. Put every use of a tie on one device"
        yield Limit("pipeline.placement", reason)
    uses_fsdp = framework == "pytorch" and job.parallel.zero > 1 and job.replicas > 1
    if uses_fsdp and ties.share_a_device and ranks > 1:
        reason = "FSDP cannot shard a weight that two stages of a rank share. Use ZeRO-1"
        yield Limit("parallel.zero", reason)
    yield from _overlap_limits(job, ("pipeline",), len(placement) > ranks)


def _overlap_limits(job: Job, kinds: tuple[Traffic, ...], interleaves: bool) -> Iterator[Limit]:
    runtime = job.runtime
    if not runtime.states("overlap"):
        return
    for traffic, choices in overlap_choices(job, interleaves).items():
        if traffic in kinds and runtime.overlaps(traffic) not in choices:
            habit = "always overlaps" if choices[0] else "cannot overlap"
            reason = f"it {habit} this layout's {traffic} traffic. Change `runtime.overlap`"
            yield Limit("runtime.overlap", reason)


def _split_limits(job: Job, partition: Partition) -> Iterator[Limit]:
    framework, graph, stages = job.runtime.framework, partition.graph, partition.stages
    if graph is None or framework not in _DEALING_IN_ORDER:
        return
    if not partition_is_consecutive(partition):
        yield Limit("pipeline.stages", "its stages are runs of consecutive layers. Reorder them")
    last_layers = [layer.name for layer in stages[-1].layers]
    if framework == "megatron" and graph.transformer and "norm" not in last_layers:
        reason = "it keeps the final norm with the head. Put `norm` in the last stage"
        yield Limit("pipeline.stages", reason)


def partition_is_consecutive(partition: Partition) -> bool:
    staged = [layer.name for stage in partition.stages for layer in stage.layers]
    return partition.graph is None or staged == [layer.name for layer in partition.graph.layers]


def schedule_limits(job: Job, placement: Placement) -> Iterator[Limit]:
    framework, schedule = job.runtime.framework, job.pipeline.schedule
    if len(placement) == 1 and schedule != "pipedream":  # any other order computes the same
        return
    name = schedule if isinstance(schedule, str) and schedule in SCHEDULE_NAMES else _WRITTEN
    key, ranks = "pipeline.schedule", job.pipeline_ranks
    if name not in _SCHEDULES[framework]:
        own = ", ".join(each for each in SCHEDULE_NAMES if each in _SCHEDULES[framework])
        yield Limit(key, f"it has no {name} schedule. Use one of: {own}")
    elif name in ("gpipe", "1f1b") and len(placement) > ranks:
        yield Limit(key, f"its {name} runs one stage on each rank. Give each stage its own device")
    elif framework == "megatron" and name == "interleaved-1f1b" and ranks in (1, len(placement)):
        yield Limit(key, "it interleaves at least 2 chunks on at least 2 ranks. Use 1f1b")
    if name in _SCHEDULES[framework] or framework in _ON_IPUS:
        found = f"{job.micro_batches} micro-batches on {ranks} ranks"
        for holds, need in _counts(job, name, len(placement)):
            if not holds:
                yield Limit("batch.batches_per_step", f"it needs {need}, and this has {found}")


def _counts(job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
    """Each rule on the number of micro-batches: whether it holds, and what it asks for."""
    framework, ranks, count = job.runtime.framework, job.pipeline_ranks, job.micro_batches
    if framework in _ON_IPUS:
        cycles = 2 * stages - 1 if job.trains else stages
        yield count >= cycles, f"at least {cycles} micro-batches for {stages} stages"
    match framework, schedule:
        case "pytorch", "1f1b":
            yield count >= ranks, f"at least {ranks} micro-batches for 1f1b"
        case "pytorch", "interleaved-1f1b" | "interleaved-zb":
            rounds = max(1, count // ranks)
            yield count % rounds == 0, f"micro-batches that divide into its {rounds} rounds"
        case "pytorch", "dualpipe-v":
            yield count >= stages, f"at least {stages} micro-batches for dualpipe-v"
        case "megatron", "interleaved-1f1b":
            yield count % ranks == 0, f"a multiple of {ranks} micro-batches to interleave"
        case "paddle", "interleaved-1f1b":
            need = "more than 2 ranks and twice as many micro-batches to interleave"
            yield ranks > 2 and count >= 2 * ranks, need


def tie_remedy(job: Job, ties: Ties) -> tuple[dict[str, Any], str]:
    """The `runtime` switches that put this framework's ties and clipping right, and what they mean.

    Both parts are empty if all is well.
    """
    runtime, training = job.runtime, job.training
    needs: dict[tuple[str, Any], str] = {}
    if training and ties.most_holders > 1 and runtime.tie_gradient != "sum":
        needs["tie_gradient", "sum"] = "all-reduce (sum) each tied gradient over its holders"
    if training and ties.most_holders > 2 and runtime.tie_group != "all":
        needs["tie_group", "all"] = "reduce each tied gradient in one group of all its holders"
    if training and ties.share_a_device and runtime.scale_grads:
        needs["scale_grads", False] = "pass scale_grads=False and divide the loss instead"
    clips = training and training.clip_grad_norm
    if clips and job.pipeline_ranks > 1 and runtime.clip_norm != "global":
        needs["clip_norm", "global"] = "clip by the norm over all ranks, counting a tie once"
    advice = f"Your training loop must {', and '.join(needs.values())}." if needs else ""
    return dict(needs.keys()), advice

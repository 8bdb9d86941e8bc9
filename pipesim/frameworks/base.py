"""The questions that a framework answers. The answers here are those of one with no quirks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, get_args

from pipesim.cost.profiles import COMPILED, Profile
from pipesim.formats import NARROW_FORMATS
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition, Placement
from pipesim.scenario.runtime import Runtime, Traffic
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalogue import SCHEDULES, Entry, entry_for

if TYPE_CHECKING:
    from pipesim.frameworks.flags import Flag, SplitJob

ALWAYS, NEVER, EITHER = (True,), (False,), (False, True)
Overlaps = dict[Traffic, tuple[bool, ...]]
"""For each kind of traffic, whether it can run beside compute: ALWAYS, NEVER or EITHER."""


class Refusal(NamedTuple):
    """One reason why a framework cannot run a job."""

    key: str
    reason: str


Rule = tuple[str, object, str]
"""A scenario key, a value that is true if the job breaks the rule, and the reason to give."""


def broken(rules: Iterable[Rule]) -> Iterator[Refusal]:
    return (Refusal(key, reason) for key, applies, reason in rules if applies)


class Ties(NamedTuple):
    """Where the uses of a model's shared weights are."""

    most_holders: int = 1
    """The largest number of pipeline ranks that hold one weight."""
    share_a_device: bool = False
    """Whether two stages of one rank use the same weight."""

    @classmethod
    def of(cls, partition: Partition) -> Self:
        share_a_device = any(
            sum(len(partition.weights_of[stage]) for stage in stages) > len(weights)
            for stages, weights in zip(partition.stages_on, partition.weights_on, strict=True)
        )
        return cls(max((len(tie.devices) for tie in partition.ties), default=1), share_a_device)


class Launch(NamedTuple):
    """A job as a framework's own launcher takes it."""

    text: str
    settings: dict[str, Any]
    """The same facts as data."""
    notes: Sequence[str] = ()


class Framework:
    title: ClassVar[str]
    switches: ClassVar[Mapping[str, Any]] = {}
    """Its values for the keys of `runtime`, where they differ from those keys' own defaults."""
    usual_switches: ClassVar[Mapping[str, Any]] = {}
    """What its users set as a matter of course. `verify` does not count these as their faults."""
    schedules: ClassVar[Sequence[str]] = ()
    """The names of those that it has built in."""
    recompute_policies: ClassVar[Sequence[str]] = ("none", "selective", "full")
    """The values of `training.recompute` that it has a setting for, from least to most saving."""
    recomputes_modules: ClassVar[bool] = False
    """Whether it takes `training.recompute_modules`."""
    optional_axes: ClassVar[Sequence[str]] = ("sequence", "expert")
    """Which of `sequence`, `context`, `expert` and `shard` it has settings for."""
    loads_schedules: ClassVar[bool] = False
    """Whether it also runs an order of work that it is given as data."""
    deals_stages_in_order: ClassVar[bool] = False
    """Whether stage s is always on rank s mod p, and is a run of consecutive layers."""
    reduces_ties_first: ClassVar[bool] = False
    """Whether tied gradients are summed before the replicas' gradients are."""
    takes_short_micro_batch: ClassVar[bool] = False
    """Whether a step's last micro-batch may be shorter, where no pipeline fixes the shapes."""
    device_kinds: ClassVar[Sequence[str]] = ("gpu", "cpu", "tpu", "ipu")
    is_ideal: ClassVar[bool] = False
    """Whether it stands for no real software, and so refuses nothing."""
    fixes: ClassVar[Mapping[str, str]] = {}
    """By the code of a diagnosed cause, how to mend it in this framework's own terms."""
    flags: ClassVar[Sequence["Flag[SplitJob]"]] = ()
    """Its own settings. One table serves for writing them and for reading them."""
    has_export: ClassVar[bool] = False
    """Whether `plan` should say what an export to it would refuse."""
    exported_switches: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """By dotted key, what an export can run where that is not just the sound value."""
    unsettable_switches: ClassVar[Sequence[str]] = ()
    """Keys that the exported release has no setting for. Stating one is no error: the export
    is estimated without it, and may write the nearest setting."""

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2].replace("_", "-")

    def has_axis(self, axis: str) -> bool:
        """Whether `plan` may search it, and an export can write it."""
        return self.is_ideal or axis in self.optional_axes

    # Defaults. These may not read `job.runtime` or `job.training`, which are made from them.

    def on(self, device_kind: str | None) -> "Framework":
        """The framework that really runs the job on this kind of device."""
        return self

    def runtime_defaults(self, job: Job) -> dict[str, Any]:
        is_compiled = job.device_kind in ("tpu", "ipu")  # a compiler fuses the loss
        defaults = {**self.switches, **({"cross_entropy": "fused"} if is_compiled else {})}
        if job.parallel.expert > 1 and self.pairs_passes(entry_for(job.pipeline.schedule)):
            defaults["overlap"] = ["data", "pipeline", "expert"]
        return defaults

    def pairs_passes(self, schedule: Entry) -> bool:
        """Whether it overlaps a paired forward and backward by default. Most run them in turn."""
        return self.is_ideal and schedule.pairs_passes

    def training_defaults(self, job: Job) -> dict[str, Any]:
        return {"master_weights": True}

    def own_split(self, blocks: int, stages: int) -> list[int] | None:
        """The blocks of each stage where none are stated, if it does not split them evenly."""
        return None

    def overridden(self, job: Job, runtime: Runtime) -> dict[str, Any]:
        """The switches that it sets by itself, whatever it is asked."""
        return {}

    # Time and memory

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return COMPILED

    def zero_stage(self, job: Job) -> int:
        """The ZeRO stage whose memory and traffic a step has."""
        return 1 if job.keeps_weights_gathered else job.parallel.zero

    def notes(self, job: Job) -> Iterator[str]:
        """What an estimate assumes of its settings."""
        return iter(())

    # What can go wrong in a job that it runs

    def defects(self, job: Job) -> Iterator[str]:
        """Known bugs that the job would meet. `plan` avoids them where another ZeRO stage does."""
        return iter(())

    def requirements(self, job: Job, partition: Partition, schedule: Schedule) -> Iterator[str]:
        """What a training loop must add, beyond what `tie_remedy` says."""
        return iter(())

    # Limits. `estimate` warns of them, `plan` and all advice keep to them, and `export` refuses.

    def limits(self, job: Job, partition: Partition) -> list[Refusal]:
        unsplit = self.layout_limits(job, partition.placement, Ties.of(partition), partition.graph)
        return unsplit if self.is_ideal else [*unsplit, *self.split_limits(job, partition)]

    def layout_limits(
        self, job: Job, placement: Placement, ties: Ties, graph: Graph | None
    ) -> list[Refusal]:
        """Those that are known before the layers are split among the stages."""
        if self.is_ideal:
            return []
        return [
            *self.schedule_limits(job, entry_for(job.pipeline.schedule), placement),
            *self.placement_limits(job, placement, ties),
            *self.parallelism_limits(job, graph),
        ]

    def sentence(self, limit: Refusal) -> str:
        return f"{self.title} would refuse this: {limit.reason}."

    def runs(self, schedule: Entry) -> bool:
        return schedule.name in self.schedules or (self.loads_schedules and schedule.is_portable)

    def schedule_limits(self, job: Job, schedule: Entry, placement: Placement) -> Iterator[Refusal]:
        key = "pipeline.schedule"
        if len(placement) == 1 and schedule.flushes:  # any other order computes the same
            return
        if not self.runs(schedule):
            own = ", ".join(name for name, each in SCHEDULES.items() if self.runs(each))
            yield Refusal(key, f"it has no {schedule.name} schedule. Use one of: {own}")
        elif len(placement) > job.pipeline_ranks and self.runs_one_stage_each(schedule):
            advice = "Give each stage its own device"
            yield Refusal(key, f"its {schedule.name} runs one stage on each rank. {advice}")
        found = f"{job.micro_batches} micro-batches on {job.pipeline_ranks} ranks"
        for holds, need in self.micro_batch_rules(job, schedule.name, len(placement)):
            if not holds:
                yield Refusal("batch.batches_per_step", f"it needs {need}, and this has {found}")

    def runs_one_stage_each(self, schedule: Entry) -> bool:
        return schedule.name in self.schedules and schedule.chunks == 1 and schedule.is_portable

    def micro_batch_rules(self, job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
        """Each rule on the number of micro-batches: whether it holds, and what it asks for."""
        return iter(())

    def placement_limits(self, job: Job, placement: Placement, ties: Ties) -> Iterator[Refusal]:
        in_order = [stage % job.pipeline_ranks for stage in range(len(placement))]
        if self.deals_stages_in_order and [each[0] for each in placement] != in_order:
            reason = "it deals its stages to the ranks in order. Leave the devices out"
            yield Refusal("pipeline.placement", reason)
        yield from self._overlap_limits(job, "pipeline", "expert")

    def parallelism_limits(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        """Those that hold whatever the schedule and the split."""
        if job.device_kind and job.device_kind not in self.device_kinds:
            reason = f"it does not run on {job.device_kind.upper()}s. Name another framework"
            yield Refusal("hardware.device", reason)
        if job.has_short_micro_batch and (
            job.pipeline_ranks > 1 or not self.takes_short_micro_batch
        ):
            each = job.batch.micro_batch_size * job.replicas * job.batch.rounds
            reason = f"its micro-batches have one size. Make `global_size` a multiple of {each}"
            yield Refusal("batch.global_size", reason)
        if has_own_recompute_modules(job) and not self.recomputes_modules:
            reason = "its selective recompute is of attention. Remove `training.recompute_modules`"
            yield Refusal("training.recompute_modules", reason)
        yield from self._overlap_limits(job, "tensor", "data")

    def recompute_limits(self, job: Job) -> Iterator[Refusal]:
        """For a framework whose models recompute only as its settings say."""
        if job.training and job.training.recompute not in self.recompute_policies:
            own = ", ".join(self.recompute_policies)
            reason = f"it has no {job.training.recompute} recompute. Use one of: {own}"
            yield Refusal("training.recompute", reason)

    def split_limits(self, job: Job, partition: Partition) -> Iterator[Refusal]:
        if self.deals_stages_in_order:
            yield from consecutive_layer_limits(partition)

    def overlaps(self, job: Job) -> Overlaps:
        """A kind of traffic that is left out can overlap or not."""
        return {}

    def overlap_choices(self, job: Job) -> Overlaps:
        """For each kind of traffic that the job has."""
        own = self.overlaps(job)
        degrees = dict(job.parallel) | {"data": job.weight_replicas}
        degrees["expert"] *= job.parallel.expert_tensor
        kinds = (each for each in get_args(Traffic) if degrees[each] > 1)
        return {traffic: own.get(traffic, EITHER) for traffic in kinds}

    def _overlap_limits(self, job: Job, *kinds: Traffic) -> Iterator[Refusal]:
        for traffic, choices in self.overlap_choices(job).items():
            is_asked = traffic in kinds and job.stated.runtime.states("overlap")
            if is_asked and job.runtime.overlaps(traffic) not in choices:
                habit = "always overlaps" if choices[0] else "cannot overlap"
                reason = f"it {habit} this layout's {traffic} traffic. Change `runtime.overlap`"
                yield Refusal("runtime.overlap", reason)

    # Export

    def inexpressible(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        """What it can run, but its flags cannot say. Each reason is a whole sentence."""
        return iter(())

    def launch(self, job: Job, partition: Partition) -> Launch:
        """A framework that overrides this is a target of `export`."""
        raise NotImplementedError


def has_own_recompute_modules(job: Job) -> bool:
    """Whether its selective recompute is of other modules than the usual `core_attn`."""
    training = job.training
    if training is None or training.recompute != "selective":
        return False
    return training.recompute_modules != ["core_attn"]


def has_master_weights(job: Job) -> bool:
    """A model in 32 bits or more has none, whatever `training.master_weights` says."""
    return bool(job.training and job.training.master_weights) and job.dtype in NARROW_FORMATS


def consecutive_layer_limits(partition: Partition) -> Iterator[Refusal]:
    if not partition.is_consecutive:
        yield Refusal("pipeline.stages", "its stages are runs of consecutive layers. Reorder them")


def pipelined_zero_limits(job: Job) -> Iterator[Refusal]:
    if (zero := job.parallel.zero) > 1 and job.pipeline_ranks > 1:
        reason = f"it does not combine ZeRO-{zero} with a pipeline. Use `parallel.zero: 1`"
        yield Refusal("parallel.zero", reason)


def key_head_limits(job: Job, graph: Graph | None) -> Iterator[Refusal]:
    """For a framework that cannot give several tensor ranks the same key head."""
    kv_heads = graph and graph.transformer and graph.transformer.kv_heads
    if kv_heads and kv_heads % (tensor := job.parallel.tensor):
        reason = f"it cannot split {kv_heads} key heads {tensor} ways. Use fewer"
        yield Refusal("parallel.tensor", reason)


def tie_remedy(job: Job, ties: Ties) -> tuple[dict[str, Any], str]:
    """The `runtime` switches that put this job's ties and clipping right, and what they mean.

    Both parts are empty if all is well.
    """
    runtime, training = job.runtime, job.training
    needs: dict[tuple[str, Any], str] = {}
    if training and ties.most_holders > 1 and runtime.tie_gradient != "sum":
        needs["tie_gradient", "sum"] = "all-reduce (sum) each tied gradient over its holders"
    # The ends of the pipeline may leave out even one of two holders.
    is_left_out = ties.most_holders > (2 if runtime.tie_group == "pairs" else 1)
    if training and is_left_out and job.pipeline_ranks > 2 and runtime.tie_group != "all":
        needs["tie_group", "all"] = "reduce each tied gradient in one group of all its holders"
    if training and (ties.share_a_device or job.batch.rounds > 1) and runtime.scale_grads:
        needs["scale_grads", False] = "pass scale_grads=False and divide the loss instead"
    clips = training and training.clip_grad_norm
    if clips and job.pipeline_ranks > 1 and runtime.clip_norm != "global":
        needs["clip_norm", "global"] = "clip by the norm over all ranks, counting a tie once"
    advice = f"Your training loop must {', and '.join(needs.values())}." if needs else ""
    return dict(needs.keys()), advice

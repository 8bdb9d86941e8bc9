"""The job: a scenario with nothing left open. Everything that times or runs a step reads this."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, cast

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.scenario import Scenario
from pipesim.scenario.fields import FloatFormat
from pipesim.scenario.hardware import Hardware
from pipesim.scenario.layout import Batch, Parallel, Pipeline, Variation
from pipesim.scenario.model import Model
from pipesim.scenario.runtime import FRAMEWORKS, Runtime
from pipesim.scenario.serving import Serving
from pipesim.scenario.training import Training

if TYPE_CHECKING:
    from pipesim.frameworks.base import Framework
    from pipesim.frameworks.serving_engine import ServingEngine


@dataclass(frozen=True, eq=False)
class Job:
    """Its degrees, counts, number format and switches are final, and agree with each other.

    The framework's defaults are derived, never stored, so they cannot outlive a change.
    """

    stated: Scenario
    """What the user wrote, with the degrees, the counts and the model's format filled in."""
    interleaves: bool
    """Whether some pipeline rank holds several stages."""
    device_kind: str | None
    """Of the first rank. None for profiled costs."""

    def __post_init__(self) -> None:
        count_replicas(self.stated, self.pipeline_ranks)
        count_micro_batches(self.stated, self.replicas)

    def changed(self, **changes: Any) -> Self:
        """A copy with the changes that `Scenario.updated` takes, checked as a new job is."""
        return replace(self, stated=self.stated.updated(**changes))

    @cached_property
    def scenario(self) -> Scenario:
        """As results show it. The framework's defaults can be read, but stay unstated."""
        runtime = self.stated.runtime.with_defaults(dict(self.runtime))
        shown = {"runtime": runtime, "training": self.training}
        if self.serving:  # the length that its graph is built for follows from the requests
            batch = {key: value for key, value in self.batch.given().items() if key != "seq"}
            return self.stated.model_copy(
                update={**shown, "serving": self.serving, "batch": Batch.model_construct(**batch)}
            )
        return self.stated.model_copy(update=shown)

    @cached_property
    def pipeline_ranks(self) -> int:
        return _final(self.parallel.pipeline, "parallel.pipeline")

    @cached_property
    def replicas(self) -> int:
        """The data-parallel degree."""
        return _final(self.parallel.data, "parallel.data")

    @property
    def weight_replicas(self) -> int:
        """The ranks that hold one dense weight and sum its gradients: data x context."""
        return self.replicas * self.parallel.context

    @property
    def zero_ranks(self) -> int:
        """How many of those make one ZeRO group."""
        parallel = self.parallel
        return (
            parallel.shard if parallel.zero and parallel.shard else self.replicas
        ) * parallel.context

    @property
    def expert_replicas(self) -> int:
        """The ranks that hold the same part of a routed expert."""
        parallel = self.parallel
        return self.weight_replicas * parallel.tensor // (parallel.expert * parallel.expert_tensor)

    @property
    def spreads_experts(self) -> bool:
        return self.parallel.expert * self.parallel.expert_tensor > 1

    @property
    def hides_dispatch(self) -> bool:
        """Whether passes run in pairs, to hide the experts' traffic."""
        return self.spreads_experts and self.runtime.overlaps("expert")

    @cached_property
    def micro_batches(self) -> int:
        """Through each replica in one call of the schedule."""
        return _final(self.batch.batches_per_step, "batch.batches_per_step")

    @property
    def step_micro_batches(self) -> int:
        """Through each replica in all the rounds of a step. They are numbered throughout."""
        return self.micro_batches * self.batch.rounds

    @property
    def last_micro_batch_size(self) -> int:
        return (self.batch.replica_size(self.replicas) - 1) % self.batch.micro_batch_size + 1

    @property
    def has_short_micro_batch(self) -> bool:
        return self.last_micro_batch_size < self.batch.micro_batch_size

    @cached_property
    def sample_slices(self) -> list[slice]:
        """Each micro-batch's part of the step's batch, replica after replica."""
        bounds = pairwise([*self.batch.starts(self.replicas), self.global_batch_size])
        return [slice(*each) for each in bounds]

    def samples(self, replica: int, micro_batch: int) -> slice:
        return self.sample_slices[replica * self.step_micro_batches + micro_batch]

    @property
    def world_size(self) -> int:
        return self.pipeline_ranks * self.parallel.ranks_per_layer * self.replicas

    @property
    def global_batch_size(self) -> int:
        return self.batch.replica_size(self.replicas) * self.replicas

    @property
    def dtype(self) -> FloatFormat:
        """Profiled costs have no tensors, and count as fp32."""
        return self.model.dtype or "fp32"

    @cached_property
    def trains(self) -> bool:
        return self.stated.trains

    @cached_property
    def framework(self) -> "Framework":
        named: Framework = FRAMEWORKS.table[self.stated.runtime.framework]
        return named.on(self.device_kind)

    @cached_property
    def runtime(self) -> Runtime:
        stated = self.stated.runtime
        remedies = stated.remedies.get(stated.framework)
        defaults = self.framework.runtime_defaults(self) | (remedies.given() if remedies else {})
        runtime = stated.with_defaults(defaults)
        if overridden := self.framework.overridden(self, runtime):
            return runtime.model_construct(runtime.model_fields_set, **dict(runtime) | overridden)
        return runtime

    @cached_property
    def training(self) -> Training | None:
        if (training := self.stated.training) is None:
            return None
        steps = {"steps": training.resume.step + 1} if training.resume else {}
        return training.with_defaults(self.framework.training_defaults(self) | steps)

    @cached_property
    def engine(self) -> "ServingEngine":
        """Who serves. Where the scenario names no framework, the most widely used engine does."""
        named = FRAMEWORKS.table["vllm"] if self.framework.is_ideal else self.framework
        return cast("ServingEngine", named)

    @cached_property
    def serving(self) -> Serving | None:
        if (serving := self.stated.serving) is None:
            return None
        own = {"requests": serving.request_count, "kv_dtype": self.dtype}
        return serving.with_defaults(own | self.engine.defaults_for(self))

    @property
    def zero_stage(self) -> int:
        """The one whose memory and traffic a step has, which is not always `parallel.zero`."""
        return self.framework.zero_stage(self)

    @property
    def keeps_weights_gathered(self) -> bool:
        """Only FSDP combines ZeRO 2 or 3 with a pipeline. It then neither reshards nor reduces
        between micro-batches, so a stage holds whole weights and gradients until it is done."""
        return self.parallel.zero > 1 and self.pipeline_ranks > 1 and self.trains

    @property
    def seed(self) -> int:
        return self.stated.seed

    @property
    def model(self) -> Model:
        return self.stated.model

    @property
    def batch(self) -> Batch:
        return self.stated.batch

    @property
    def hardware(self) -> Hardware:
        return self.stated.hardware

    @property
    def parallel(self) -> Parallel:
        return self.stated.parallel

    @property
    def pipeline(self) -> Pipeline:
        return self.stated.pipeline

    @property
    def variation(self) -> Variation:
        return self.stated.variation


def _final(count: int | None, key: str) -> int:
    if count is None:
        raise ScenarioError("is left open, but a job has it settled.", key)
    return count


def count_replicas(scenario: Scenario, devices: int) -> int:
    """For a pipeline of that many ranks. Refuses degrees that do not make `hardware.count`."""
    count, parallel = scenario.hardware.count, scenario.parallel
    replica = devices * parallel.ranks_per_layer
    replicas = parallel.data or max(1, (count or 0) // replica)
    if replicas * replica > limits.DEVICES:
        message = f"makes {replicas * replica:,} devices, past the limit of {limits.DEVICES:,}."
        raise ScenarioError(f"{message} Use smaller degrees.", "parallel")
    if count and count != replicas * replica:
        fitting = sorted({max(1, count // replica) * replica, -(-count // replica) * replica})
        advice = f"Set parallel.data to {count // replica}"
        if count % replica:
            advice = f"The nearest counts that fit: {' or '.join(map(str, fitting))}"
        context = f" x context {parallel.context}" * (parallel.context > 1)
        raise ScenarioError(
            f"is {count}, but pipeline {devices} x tensor {parallel.tensor}{context} x data "
            f"{replicas} makes {replicas * replica}. {advice}.",
            "hardware.count",
        )
    return replicas


def count_micro_batches(scenario: Scenario, replicas: int, in_rows: int | None = None) -> int:
    """`in_rows` is the count in a written schedule. Refuses counts that make another batch."""
    batch = scenario.batch
    if batch.global_size is None:
        if count := batch.batches_per_step or in_rows:
            return count
        raise ScenarioError("needs `batches_per_step` or `global_size`. Add one.", "batch")
    each = batch.micro_batch_size * replicas
    count = batch.batches_per_step or -(-batch.global_size // (each * batch.rounds))
    most = count * batch.rounds * each
    least = most - each + replicas  # with one sample in each replica's last micro-batch
    if batch.global_size not in range(least, most + 1, replicas):
        rounds = f" in each of {batch.rounds} rounds" * (batch.rounds > 1)
        sizes = [most]
        if least < batch.global_size < most:
            sizes = [batch.global_size // replicas * replicas + n for n in (0, replicas)]
        elif count > 1 and not batch.batches_per_step:
            sizes = [most - batch.rounds * each, least]
        raise ScenarioError(
            f"is {batch.global_size}, but {count} micro-batches of {batch.micro_batch_size} on "
            f"{replicas} replicas{rounds} make {most}. Only the last can be shorter, and alike on "
            f"every replica. Make them agree, as {' or '.join(map(str, sizes))} would.",
            "batch.global_size",
        )
    return count

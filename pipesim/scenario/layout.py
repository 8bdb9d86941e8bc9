"""The `batch`, `parallel`, `pipeline` and `variation` sections: how work is spread out."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pipesim import limits
from pipesim.errors import suggest
from pipesim.scenario.fields import (
    Choice,
    Count,
    LocalPath,
    Positive,
    Registered,
    Seconds,
    Section,
    Share,
    Whole,
    local_path,
)

SCHEDULES = Registered("pipesim.schedule.catalogue", "SCHEDULES")
Rank = Annotated[Whole, Field(lt=limits.PIPELINE_RANKS)]


class Batch(Section):
    """What goes through the model in one step."""

    micro_batch_size: Count = Field(1, description="Samples in one micro-batch.")
    batches_per_step: Count | None = Field(
        None, description="Micro-batches through each replica in one call of the schedule."
    )
    rounds: Count = Field(
        1,
        description="Calls of the schedule, of `batches_per_step` micro-batches each, before one "
        "update.",
    )
    global_size: Count | None = Field(
        None,
        description="Samples in a step over all replicas; may replace `batches_per_step`. Where "
        "the micro-batches do not divide it, each replica's last one is shorter.",
    )
    seq: Count | None = Field(None, description="Tokens in a sample.")
    data: LocalPath | None = Field(
        None,
        description="An `.npz` keyed by input name, or an `.npy` of token rows of length "
        "`seq` + 1. Rows are used in order, and again when they run out. Default: seeded random.",
    )
    padding: Share = Field(0.0, description="Mean share of targets masked out, varying by row.")

    def replica_size(self, replicas: int) -> int:
        """The samples that each replica takes in a step. An open count of micro-batches is 1."""
        full = self.micro_batch_size * (self.batches_per_step or 1) * self.rounds
        short = (self.global_size or 0) // replicas
        return short if full - self.micro_batch_size < short < full else full

    def starts(self, replicas: int) -> list[int]:
        """The first sample of each of a step's micro-batches, replica after replica."""
        each = self.replica_size(replicas)
        own = range(0, each, self.micro_batch_size)
        return [replica * each + start for replica in range(replicas) for start in own]


class Parallel(Section):
    """Degrees of parallelism. Ranks fill nodes in the order tensor, context, data, pipeline."""

    pipeline: Count | None = Field(
        None, le=limits.PIPELINE_RANKS, description="Default: what the stages need, else 1."
    )
    tensor: Count = Field(1, le=limits.DEVICES, description="Tensor-parallel degree.")
    context: Count = Field(
        1, le=limits.DEVICES, description="Context-parallel degree: ranks that share a sequence."
    )
    data: Count | None = Field(
        None, le=limits.DEVICES, description="Replicas. Default: from `hardware.count`, else 1."
    )
    sequence: bool = Field(False, description="Sequence parallelism, over the tensor group.")
    zero: Whole = Field(0, le=3, description="ZeRO stage. It shards over data x context.")
    shard: Count | None = Field(
        None,
        le=limits.DEVICES,
        description="Replicas in one ZeRO group; the groups replicate each other (HSDP). "
        "Default: all.",
    )
    expert: Count = Field(
        1,
        le=limits.DEVICES,
        description="Expert-parallel degree. It adds no devices: it spreads the experts over "
        "those of one pipeline rank.",
    )
    expert_tensor: Count = Field(
        1, le=limits.DEVICES, description="Tensor-parallel degree within each expert."
    )

    @property
    def ranks_per_layer(self) -> int:
        """How many devices share the work of one layer on one micro-batch."""
        return self.tensor * self.context


class StageEntry(Section):
    """One stage, written out."""

    layers: list[str] = Field(min_length=1, description="Names; `block.3..9` is inclusive.")
    device: Rank | None = Field(None, description="Default: where the schedule puts it.")


class Pipeline(Section):
    """Stages, their devices and the order of work."""

    schedule: Annotated[str, SCHEDULES] | str | list[list[str]] = Field(
        "1f1b",
        description="A name, the path of a PyTorch schedule CSV, or rows of actions such as "
        "`[[0F0, 0B0], [1F0, 1B0]]`.",
    )
    chunks: Count | None = Field(
        None, le=limits.STAGES, description="Stages on each device. Default: the schedule's."
    )
    split: Choice[Literal["even", "balanced", "memory"]] | list[Whole] | None = Field(
        None,
        description="`even` (the default), `balanced` (least time), `memory` (fewest devices), "
        "or blocks for each stage.",
    )
    placement: list[Rank] | None = Field(
        None, min_length=1, description="Each stage's device. Default: the schedule's."
    )
    stages: list[StageEntry] | None = Field(None, min_length=1, description="Instead of `split`.")
    max_in_flight: Count | None = Field(
        None, description="For `auto`: the most stage activations on a device. Default: what fits."
    )

    @property
    def is_placed(self) -> bool:
        """Whether the user has chosen the stages' devices."""
        return bool(self.placement) or any(each.device is not None for each in self.stages or ())

    def _is_searched(self) -> bool:
        return bool((entry := SCHEDULES.table.get(str(self.schedule))) and entry.is_searched)

    @field_validator("schedule", mode="before")
    @classmethod
    def _spell_cells(cls, schedule: object) -> object:
        """Python may pass any actions that print as cells, such as PyTorch's `pipeline_order`."""
        rows = schedule
        if isinstance(schedule, dict) and set(schedule) == set(range(len(schedule))):
            rows = [schedule[rank] for rank in range(len(schedule))]
        if isinstance(rows, list | tuple) and all(isinstance(row, list | tuple) for row in rows):
            return [["" if cell is None else str(cell) for cell in row] for row in rows]
        return schedule

    @field_validator("schedule")
    @classmethod
    def _name_or_file(cls, schedule: object, info: ValidationInfo) -> object:
        if not isinstance(schedule, str):
            return schedule
        if schedule.strip().lower() in SCHEDULES.table:
            return schedule.strip().lower()
        path = local_path(schedule, info)
        if path.suffix or path.is_file():
            return str(path)
        hint = suggest(schedule, SCHEDULES.table)
        raise ValueError(f"{schedule!r} is neither a schedule nor a CSV file. {hint}")

    @model_validator(mode="after")
    def _says_it_once(self) -> Self:
        if self.stages and self.split is not None:
            raise ValueError("`stages` replaces `split`. Remove one of them.")
        if self.placement and any(stage.device is not None for stage in self.stages or ()):
            raise ValueError("the stages name their devices already. Remove `placement`.")
        if self.max_in_flight and not self._is_searched():
            raise ValueError("`max_in_flight` steers only `schedule: auto`. Set that or remove it.")
        return self


class Variation(Section):
    """Devices that run slower or less steadily than their model."""

    slow_devices: dict[Rank, Positive] = Field(
        {}, description="How many times longer each pipeline rank computes, such as `{2: 1.3}`."
    )
    slow_layers: dict[str, tuple[Positive, Positive]] = Field(
        {},
        description="How many times longer layers take than predicted, forward and backward, "
        "such as `{block.0..7: [1.2, 1.1]}`. A loss goes with the layer that it reads.",
    )
    stall: Seconds = Field(
        0.0, description="How long all devices wait before each step, as for the data loader."
    )
    jitter: Share = Field(0.0, description="Relative deviation of each action's time; seeded.")
    trials: Count = Field(20, le=10_000, description="Steps simulated for the spread of times.")

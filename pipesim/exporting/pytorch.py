"""A schedule file for torch.distributed.pipelining 2.13, and a module that trains with it."""

from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.exporting import retargeting, script
from pipesim.exporting.result import Export
from pipesim.formats import FORMATS
from pipesim.frameworks import exportable
from pipesim.frameworks.base import Ties, has_master_weights, tie_remedy
from pipesim.frameworks.pytorch import FRAMEWORK as PYTORCH
from pipesim.job import Job
from pipesim.scenario.runtime import Runtime
from pipesim.schedule import ticks
from pipesim.schedule.actions import Kind, Schedule
from pipesim.schedule.catalogue import PLAIN, entry_for
from pipesim.schedule.csv_format import KEY, to_csv
from pipesim.simulation.setup import Setup


def export(source: Setup) -> Export:
    graph = script.runnable_graph(source, "torch")
    setup, notes = retargeting.retargeted(source, PYTORCH)
    schedule = _loadable(setup, source)
    if schedule.is_verbatim and setup.job.parallel.zero > 1 and setup.job.replicas > 1:
        message = "under FSDP, PyTorch must place the transfers itself. Leave them out of the rows."
        raise ScenarioError(message, KEY)
    firsts = [stage.layers[0] for stage in setup.partition.stages[1:]]
    settings = {
        **script.shared_settings(setup),
        **_update_settings(setup.job),
        **_schedule_settings(setup, schedule),
        "split_points": [script.submodule_of(graph, layer) for layer in firsts],
        "schedule_csv": to_csv(schedule),
    }
    text = script.script("PyTorch", settings, ["torch"])
    if graph.traced:
        from pipesim.exporting.traced import layer_code

        text += f"\n\n{layer_code(graph)}"
    return Export(
        to="torch",
        text=text,
        settings=settings | {"environment": {}},
        notes=notes,
        scenario=setup.scenario,
    )


def export_csv(source: Setup) -> Export:
    """Only the order of work. The user's loop is taken to do what PyTorch does by default,
    except where the scenario states otherwise."""
    setup = retargeting.under_framework(source, PYTORCH, exportable.chosen(source.job))
    schedule, partition = _loadable(setup, source), setup.partition
    unaided = setup.job.changed(runtime=Runtime.model_validate({"framework": PYTORCH.name}))
    _, advice = tie_remedy(unaided, Ties.of(partition))
    warnings = [advice] if advice else []
    warnings += PYTORCH.requirements(setup.job, partition, schedule)
    if any(edge.target > edge.source + 1 for edge in partition.edges):
        warnings.append("PyTorch sends only to the next stage: pass each skip tensor along.")
    return Export(
        to="torch-csv",
        text=to_csv(schedule),
        settings=_schedule_settings(setup, schedule) | {"environment": {}},
        warnings=warnings,
        scenario=setup.scenario,
    )


def _schedule_settings(setup: Setup, schedule: Schedule) -> dict[str, Any]:
    return {
        "rank_of_stage": [devices[0] for devices in setup.partition.placement],
        "micro_batches": setup.job.micro_batches,
        "format": "compute_comms" if schedule.is_verbatim else "compute_only",
    }


def _update_settings(job: Job) -> dict[str, Any]:
    training, dtype = job.training, job.dtype
    if training is None:
        return {}
    loss_scale = training.first_loss_scale
    return {
        "optimizer": script.OPTIMIZERS[training.optimizer],
        "clip_grad_norm": training.clip_grad_norm,
        "master_weights": has_master_weights(job),
        "loss_scale": loss_scale if FORMATS[dtype].needs_loss_scale else None,
        "overlap_data": job.runtime.overlaps("data") and job.replicas > 1,
        "return_outputs": job.runtime.return_outputs,
    }


def _loadable(setup: Setup, source: Setup) -> Schedule:
    """The schedule as PyTorch's loader takes it, once the layout is known to run there."""
    job, schedule = setup.job, setup.schedule
    entry, placement = entry_for(job.pipeline.schedule), setup.partition.placement
    if not entry.is_portable:
        habit = "waits at barriers" if entry.has_barriers else "updates weights within a step"
        habit = "holds each stage on two ranks" if entry.copies > 1 else habit
        message = f"PyTorch cannot load {entry.name}, which {habit}."
        raise ScenarioError(f"{message} Use {entry.leaner or PLAIN.name}.", KEY)
    broken = PYTORCH.limits(job, setup.partition)
    if source.job.framework is not PYTORCH:  # the built-in schedules' rules do not bind a file
        lifted = list(PYTORCH.schedule_limits(job, entry, placement))
        broken = [each for each in broken if each not in lifted]
    retargeting.refuse_limits(PYTORCH, broken)
    retargeting.refuse_overflow(setup)
    if not job.trains:  # its loader insists on backwards, which schedule.eval() then skips
        backwards = ticks.gpipe(placement, job.micro_batches).only(Kind.B)
        rows = zip(schedule.only(Kind.F).rows, backwards.rows, strict=True)
        schedule = Schedule.from_rows([forward + backward for forward, backward in rows])
    last = (schedule.stage == len(placement) - 1) & (schedule.kind == Kind.F)
    if np.any(np.diff(schedule.micro_batch[last]) < 0):
        message = "PyTorch needs the last stage's forwards in micro-batch order. Reorder them."
        raise ScenarioError(message, KEY)
    return schedule

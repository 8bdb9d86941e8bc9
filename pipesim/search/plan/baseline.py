"""What plans are set against: the user's own layout, or else the best plain one."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from math import inf
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.scenario import Scenario
from pipesim.scenario.layout import Parallel, Pipeline
from pipesim.schedule.catalogue import PLAIN
from pipesim.search.plan.candidates import Candidate, LayerSharding
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.figures import plan_of
from pipesim.search.plan.planner import Budget, Planner
from pipesim.search.plan.trials import Trial
from pipesim.search.results import Plan
from pipesim.search.workers import Workers

_MOST_TRUSTED_FACTOR = 2
_MOST_STARTS = 2
_BUDGET = Budget(proving=500, listing=0, most=800)


def opened(scenario: Scenario, job: Job) -> Scenario:
    """The job's model, devices and global batch, with every key of its layout left open."""
    scenario = scenario.updated(measured=None, hardware={"count": job.world_size})
    if scenario.model.costs:  # the times belong to these stages and micro-batches
        stages = {"schedule": None, "max_in_flight": None, "chunks": job.pipeline.chunks}
        return scenario.updated(
            parallel={"pipeline": job.pipeline_ranks, "data": job.replicas},
            batch={"batches_per_step": job.micro_batches},
            pipeline=stages
            | ({} if job.pipeline.chunks else {"placement": job.pipeline.placement}),
        )
    sizes = dict.fromkeys(("micro_batch_size", "batches_per_step", "rounds"))
    changes: dict[str, Any] = {
        "parallel": dict.fromkeys(Parallel.model_fields),
        "pipeline": dict.fromkeys(Pipeline.model_fields),
        "batch": sizes | {"global_size": job.global_batch_size},
        "runtime": {"overlap": None},
    }
    if training := scenario.training:  # an empty section would be refused
        recompute = {"recompute": None, "recompute_modules": None}
        changes["training"] = recompute | {"optimizer": training.optimizer}
    if keeps_layer_work(job):
        changes["parallel"] |= {key: getattr(job.parallel, key) for key in LayerSharding._fields}
        changes["batch"]["micro_batch_size"] = job.batch.micro_batch_size
        if training:
            changes["training"] = {"recompute": training.recompute}
    return scenario.updated(**changes)


def keeps_layer_work(job: Job) -> bool:
    """Layers that were measured far from the model's times need not scale as the model says."""
    factors = chain.from_iterable(job.variation.slow_layers.values())
    return any(max(each, 1 / each) > _MOST_TRUSTED_FACTOR for each in factors)


def plain_baseline(explorer: Explorer, found: Sequence[Trial], workers: Workers) -> Plan | None:
    """The fastest even 1F1B layout that fits or, if none does, the winner made plain.

    The search starts from those of the planner's best that come nearest to one.
    """
    space, config = explorer.space, found[0].candidate.config
    asked, pipeline = space.scenario, space.scenario.pipeline
    plain: dict[str, Any] = {"schedule": PLAIN.name, "max_in_flight": None}
    if space.graph:
        plain |= {"split": "even", "chunks": 1, "placement": None, "stages": None}
    scenario = asked.updated(pipeline=plain)
    # What the replaced keys had implied stays fixed.
    written = space.schedules.written
    if written or pipeline.stages or pipeline.placement or isinstance(pipeline.split, list):
        scenario = scenario.updated(parallel={"pipeline": config.degrees.pipeline})
    if written:
        scenario = scenario.updated(batch={"batches_per_step": config.micro_batches})

    explorer = explorer.changed(scenario)
    jobs, alike = explorer.space.jobs, list[Plan]()
    others = (each.candidate for each in found[1:])
    near = [each.config for each in others if each.choice.entry is PLAIN][:_MOST_STARTS]
    for each in dict.fromkeys([config, *near]):
        for choice in explorer.space.schedules.allowed(each)[:1]:
            with suppress(ScenarioError):  # such as more stages than blocks
                alike.append(plan_of(jobs.scenario_of(Candidate(each, choice), None), asked))
    fitting = (each for each in alike if _keeps_margin(each, explorer.margin))
    fastest = min(fitting, key=lambda each: each.step_time_s, default=None)
    planner = Planner(explorer, 1, _BUDGET, fastest.step_time_s if fastest else inf)
    planner.run(workers)
    if planner.best:
        return plan_of(jobs.scenario_of(planner.best[0].candidate, planner.best[0].split), asked)
    return fastest or next(iter(alike), None)


def is_a_plan_too(baseline: Plan, explorer: Explorer) -> bool:
    """Whether the plain baseline is among the layouts that were asked for."""
    is_open = not explorer.space.scenario.pipeline.given()
    return is_open and _keeps_margin(baseline, explorer.margin)


def _keeps_margin(plan: Plan, margin: float) -> bool:
    return (plan.headroom_bytes or 0) >= margin * (plan.peak_memory_bytes or 0)

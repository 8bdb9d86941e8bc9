"""A plan's figures, and where its lead over the plain even 1F1B layout comes from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pipesim.errors import ScenarioError
from pipesim.progress import silent
from pipesim.schedule.catalogue import PLAIN
from pipesim.search.plan.candidates import DEGREE_KEYS, Candidate, ParallelConfig
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.planner import Planner
from pipesim.search.plan.space import Space
from pipesim.search.plan.split_search import Split, Trial, estimate_layout
from pipesim.search.results import Gain, Plan
from pipesim.search.workers import Workers

_CONFIG_WORDS = {
    **{key: key for key in (*DEGREE_KEYS, "expert")},
    "micro_batch_size": "micro-batch size",
    "zero": "ZeRO",
    "sequence": "sequence parallelism",
    "recompute": "recompute",
}


def plan_of(space: Space, candidate: Candidate, split: Split | None) -> Plan:
    estimate, requires = estimate_layout(space, candidate, split)
    partition, config = estimate.setup.partition, candidate.config
    headrooms = [
        device.capacity_bytes - device.peak_memory_bytes
        for device in estimate.devices
        if device.capacity_bytes is not None and device.peak_memory_bytes is not None
    ]
    return Plan(
        step_time_s=estimate.step_time_s,
        mfu=estimate.mfu,
        fits=estimate.fits,
        peak_memory_bytes=estimate.peak_memory_bytes,
        headroom_bytes=min(headrooms, default=None),
        **config.parallel,
        micro_batch_size=config.micro_batch_size,
        batches_per_step=config.micro_batches,
        recompute=config.recompute,
        schedule=candidate.choice.schedule,
        chunks=max(map(len, partition.stages_on)),
        split=list(split) if split else None,
        placement=[devices[0] for devices in partition.placement],
        requires=requires,
        scenario=estimate.scenario,
        estimate=estimate,
    )


@dataclass(frozen=True)
class Baseline:
    space: Space
    """Of the layouts with an even split and 1F1B."""
    plan: Plan

    @classmethod
    def find(cls, explorer: Explorer, winner: Trial, workers: Workers) -> Self | None:
        """The fastest plain layout that fits or, if none does, the winner's degrees made plain."""
        scenario, config = explorer.space.scenario, winner.candidate.config
        plain: dict[str, Any] = {"schedule": PLAIN.name, "max_in_flight": None}
        if explorer.space.graph:
            plain |= {"split": "even", "chunks": 1, "placement": None, "stages": None}
        scenario = scenario.updated(pipeline=plain)
        # What the replaced keys had implied stays fixed.
        configs = explorer.space.configs
        if all(each.pipeline == config.pipeline for each in configs):
            scenario = scenario.updated(parallel={"pipeline": config.pipeline})
        if explorer.space.written:
            scenario = scenario.updated(batch={"batches_per_step": config.micro_batches})
        explorer = explorer.with_scenario(scenario)
        planner = Planner(explorer, top=1)
        planner.run(workers, silent)
        if planner.best:
            best = planner.best[0]
            return cls(explorer.space, plan_of(explorer.space, best.candidate, best.split))
        plan = _plain(explorer.space, config)
        return cls(explorer.space, plan) if plan else None

    def compare(self, plan: Plan, space: Space, trial: Trial) -> None:
        """Go from the baseline to the plan one change at a time, timing each with the engine."""
        plan.speedup = self.plan.step_time_s / plan.step_time_s if plan.step_time_s else None
        stops = (_plain(self.space, trial.candidate.config), _evenly(space, trial.candidate), plan)
        before = self.plan
        for stop in filter(None, stops):
            if change := ", ".join(_changes(before, stop, with_split=stop is plan)):
                plan.gains.append(Gain(change, before.step_time_s - stop.step_time_s))
                before = stop


def _plain(space: Space, config: ParallelConfig) -> Plan | None:
    choices = space.choices(config)
    return _evenly(space, Candidate(config, choices[0])) if choices else None


def _evenly(space: Space, candidate: Candidate) -> Plan | None:
    if space.scenario.pipeline.stages:
        return None
    try:
        return plan_of(space, candidate, space.even_split(candidate.choice))
    except ScenarioError:  # such as more stages than blocks
        return None


def _changes(before: Plan, after: Plan, with_split: bool) -> Iterator[str]:
    for key, word in _CONFIG_WORDS.items():
        if (value := getattr(after, key)) != getattr(before, key):
            yield f"{word} { ({True: 'on', False: 'off'}[value] if key == 'sequence' else value) }"
    is_reordered = (after.schedule, after.chunks) != (before.schedule, before.chunks)
    if is_reordered:
        yield after.schedule + (f" with {after.chunks} chunks" if after.chunks > 1 else "")
    if _has_local_tie(after) and not _has_local_tie(before) and after.pipeline > 1:
        yield "the tie on one device"
    if with_split and (after.split, after.placement) != (before.split, before.placement):
        yield "the uneven split" if after.split else "the stated stages"


def _has_local_tie(plan: Plan) -> bool:
    return any(len(tie.devices) == 1 for tie in plan.estimate.ties)

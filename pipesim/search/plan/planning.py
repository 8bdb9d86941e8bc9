"""From a scenario to its best plans, each set against a baseline."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

from pipesim.errors import ScenarioError
from pipesim.frameworks import exportable
from pipesim.model.divisors import IndivisibleError
from pipesim.parity.result import Parity
from pipesim.partition.split import by_counts
from pipesim.progress import Progress, silent
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan import gains, infeasible
from pipesim.search.plan.baseline import is_a_plan_too, keeps_layer_work, opened, plain_baseline
from pipesim.search.plan.bounds.splits import ROUNDING
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.figures import described, plan_of
from pipesim.search.plan.planner import Planner
from pipesim.search.plan.space import Space
from pipesim.search.prepare import prepare
from pipesim.search.results import Plan, Plans, Shortfall
from pipesim.search.workers import Workers
from pipesim.simulation.validation import memory_margin

_MOST_VERIFIED_RANKS = 64
# Of the reasons why choices were left out, those on these keys explain the most.
_TELLING_KEYS = (
    "runtime.framework",
    "batch.global_size",
    "parallel.tensor",
    "parallel.sequence",
    "parallel.context",
    "parallel.shard",
    "parallel.expert_tensor",
    "parallel.expert",
)


def plan(
    scenario: Scenario,
    top: int,
    improve: bool,
    margin: float | None,
    workers: Workers,
    progress: Progress,
) -> Plans:
    asked, own = scenario, None
    if improve:
        setup = prepare(scenario)
        asked = opened(scenario, setup.job)
        own = described(setup, [], scenario)
    explorer = Explorer(_packed(asked) if asked.pipeline.split == "memory" else asked)
    _check(explorer.space, top, margin)
    explorer = explorer.changed(margin=_usual_margin(explorer, asked) if margin is None else margin)
    to_beat = own if own and own.fits is not False else None
    notes = list(_notes(explorer.space))
    if own and keeps_layer_work(own.estimate.job):
        notes.append(
            "The measured layers are far from the model's times, so the micro-batch size, the "
            "sharding of a layer and recompute stay as they were measured."
        )

    def search() -> Planner:
        planner = Planner(explorer, top, to_beat_s=to_beat.step_time_s if to_beat else inf)
        planner.run(workers, progress)
        return planner

    with workers:
        planner, warnings = search(), []
        if explorer.margin and not (planner.best or to_beat):
            warnings = [f"No layout keeps a memory margin of {explorer.margin:.0%}. This has less."]
            explorer = explorer.changed(margin=0.0)
            planner = search()
        best = sorted(planner.best, key=lambda trial: trial.step_s)
        baseline = own or (plain_baseline(explorer, planner.found, workers) if best else None)

    space = explorer.space
    plans = [plan_of(space.jobs.scenario_of(*trial[2:]), space.scenario) for trial in best]
    if baseline and not own and is_a_plan_too(baseline, explorer):
        # Its search is narrower, and so may get further than one that ran out of budget.
        is_faster = baseline.step_time_s < plans[0].step_time_s * (1 - ROUNDING)
        plans = [replace(baseline, gains=[]), *plans][:top] if is_faster else plans
    if baseline:
        for each in plans:
            gains.compare(each, baseline)
    if to_beat and not plans:
        plans = [replace(to_beat, speedup=1.0, gains=[])]
        notes.append("No faster layout was found, so the plan is your own.")
    notes += _notes_on(plans[0]) if plans else ()
    shortfall = None if plans else _shortfall(explorer, planner, notes)
    best_s = plans[0].step_time_s if plans else inf
    shown = shortfall.closest if shortfall else plans[0]
    return Plans(
        plans=plans,
        baseline=baseline,
        improves=improve,
        optimal=bool(plans) and planner.open_s >= best_s * (1 - ROUNDING),
        lower_bound_s=min(best_s, planner.open_s) if plans else None,
        memory_margin=explorer.margin,
        effort=planner.effort,
        shortfall=shortfall,
        notes=notes,
        warnings=shown.estimate.warnings + (warnings if plans else []),
        scenario=scenario,
    )


def is_quick_to_verify(plan: Plan) -> bool:
    """A miniature shrinks the layers, but runs every rank that shares one."""
    sharing = max(plan.tensor * plan.context, plan.expert * plan.expert_tensor)
    return plan.pipeline * sharing <= _MOST_VERIFIED_RANKS


def verified(plan: Plan, progress: Progress = silent) -> Parity:
    """On a miniature, which a transformer's stored weights would rule out."""
    from pipesim.parity.simulated.verification import verify

    setup = plan.estimate.setup
    model = plan.scenario.model
    if setup.graph and setup.graph.stored and (model.transformer or model.huggingface):
        setup = prepare(plan.scenario.updated(model={"weights": "random"}))
    return verify(setup, progress, shrink=True)


def _packed(scenario: Scenario) -> Scenario:
    """`split: memory` settles the devices and the stages, as it would for `estimate`."""
    packed = prepare(scenario).scenario
    pipeline = {key: getattr(packed.pipeline, key) for key in ("split", "stages", "placement")}
    degrees = {
        key: getattr(packed.parallel, key) for key in ("pipeline", "tensor", "context", "data")
    }
    hardware = {"count": packed.hardware.count, "device": packed.hardware.device}
    return scenario.updated(pipeline=pipeline, parallel=degrees, hardware=hardware)


def _check(space: Space, top: int, margin: float | None) -> None:
    scenario, split = space.scenario, space.scenario.pipeline.split
    if top < 1:
        raise ScenarioError(f"found top={top}, but there must be at least one plan.")
    if margin is not None and not 0 <= margin < 1:
        raise ScenarioError(f"found a memory margin of {margin}. Give a share, such as 0.05.")
    if scenario.variation.jitter:
        message = (
            "would rank layouts by their luck. Plan without it, then estimate the plan with it."
        )
        raise ScenarioError(message, "variation.jitter")
    if space.graph and isinstance(split, list):
        by_counts(space.graph, split)
    try:
        _require_layouts(space)
    except IndivisibleError as error:
        name = error.key.removeprefix("parallel.")
        raise error.among_working(
            lambda n: _require_layouts(Space(scenario.updated(parallel={name: n}), space.graph))
        ) from None


def _require_layouts(space: Space) -> None:
    if space.first is None:
        objections = space.objections
        is_open = not space.scenario.parallel.pipeline
        keys = (*_TELLING_KEYS, *["hardware.count"] * is_open, *objections)
        raise next(objections[key] for key in keys if key in objections)


def _usual_margin(explorer: Explorer, asked: Scenario) -> float:
    """`split: memory` and `schedule: auto` are asked for because they use all that there is."""
    space, pipeline = explorer.space, asked.pipeline
    if pipeline.split == "memory" or entry_for(pipeline.schedule).is_searched:
        return 0.0
    assert space.first
    return memory_margin(space.jobs.of(space.first.config), space.graph) if space.graph else 0.0


def _shortfall(explorer: Explorer, planner: Planner, notes: list[str]) -> Shortfall:
    closest = infeasible.leanest(explorer) if explorer.space.graph else None
    if closest is None:
        costing = explorer.floors.errors if explorer.space.graph else []
        reasons = [*planner.errors, *costing, *explorer.space.objections.values()]
        raise reasons[0] if reasons else ScenarioError("no layout that the keys allow can run.")
    present = explorer.space.scenario.hardware.count or closest.devices
    devices, freed = infeasible.fewest_devices(explorer, present)
    if freed:
        notes.append(f"{devices} devices do only if `parallel` and the split are left open.")
    elif devices is None:
        notes.append("More devices do not help. Try a shorter sequence or a smaller micro-batch.")
    return Shortfall(-(closest.headroom_bytes or 0), closest, devices)


def _notes_on(best: Plan) -> Iterator[str]:
    if idle := best.idle_devices:
        left = "one device" if idle == 1 else f"{idle:,} devices"
        yield f"Leaving {left} idle is fastest: the plan has `hardware.count: {best.devices}`."
    setup, framework = best.estimate.setup, best.estimate.job.framework
    yield from setup.layout.who_could_run_it()
    if framework.has_export and setup.graph:
        switches = exportable.switches_of(framework)
        for key, reason in exportable.objections(framework, setup.job, setup.graph, switches):
            yield f"`export` cannot write this plan. {key}: {reason}"


def _notes(space: Space) -> Iterator[str]:
    scenario = space.scenario
    if space.graph is None:
        yield "Profiled times belong to their stages, so only the schedule was searched."
        return
    if scenario.hardware.count is None:
        yield "Without `hardware.count`, the degrees of parallelism stay as they are."
    if scenario.batch.global_size is None:
        yield "Without `batch.global_size`, the micro-batch size and the replicas are not searched."

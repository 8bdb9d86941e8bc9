"""From a scenario to its best plans, each set against the plain layout."""

from collections.abc import Iterator
from math import inf

from pipesim.errors import ScenarioError
from pipesim.frameworks import exportable
from pipesim.model.divisors import IndivisibleError
from pipesim.parity.result import Parity
from pipesim.partition.split import by_counts
from pipesim.progress import Progress, silent
from pipesim.scenario import Scenario
from pipesim.search.plan import infeasible
from pipesim.search.plan.baseline import Baseline, plan_of
from pipesim.search.plan.bounds import ROUNDING
from pipesim.search.plan.candidates import DEGREE_KEYS
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.idle_devices import idle_device_notes
from pipesim.search.plan.planner import Planner
from pipesim.search.plan.space import Space
from pipesim.search.prepare import prepare
from pipesim.search.results import Plan, Plans, Shortfall
from pipesim.search.workers import Workers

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


def plan(scenario: Scenario, top: int, workers: Workers, progress: Progress) -> Plans:
    explorer = Explorer(_packed(scenario) if scenario.pipeline.split == "memory" else scenario)
    space = explorer.space
    _check(space, top)
    with workers:
        planner = Planner(explorer, top)
        planner.run(workers, progress)
        best = sorted(planner.best, key=lambda trial: trial.step_s)
        baseline = Baseline.find(explorer, best[0], workers) if best else None
    plans = [plan_of(space, trial.candidate, trial.split) for trial in best]
    if baseline:
        for each, trial in zip(plans, best, strict=True):
            baseline.compare(each, space, trial)
    notes = [*_notes(space), *(idle_device_notes(explorer, plans[0]) if plans else ())]
    notes += _framework_notes(plans[0]) if plans else ()
    shortfall = None if plans else _shortfall(explorer, planner, notes)
    best_s = plans[0].step_time_s if plans else inf
    shown = shortfall.closest if shortfall else plans[0]
    return Plans(
        plans=plans,
        baseline=baseline.plan if baseline else None,
        optimal=bool(plans) and planner.open_s >= best_s * (1 - ROUNDING),
        lower_bound_s=min(best_s, planner.open_s) if plans else None,
        effort=planner.effort,
        shortfall=shortfall,
        notes=notes,
        warnings=shown.estimate.warnings,
        scenario=scenario,
    )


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
    degrees = {key: getattr(packed.parallel, key) for key in DEGREE_KEYS}
    hardware = {"count": packed.hardware.count, "device": packed.hardware.device}
    return scenario.updated(pipeline=pipeline, parallel=degrees, hardware=hardware)


def _check(space: Space, top: int) -> None:
    scenario, split = space.scenario, space.scenario.pipeline.split
    if top < 1:
        raise ScenarioError(f"found top={top}, but there must be at least one plan.")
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
    if not any(map(space.choices, space.configs)):
        raise _why_empty(space)


def _why_empty(space: Space) -> ScenarioError:
    keys = _TELLING_KEYS if space.scenario.parallel.pipeline else (*_TELLING_KEYS, "hardware.count")
    telling = (each for key in keys for each in space.objections if each.key == key)
    return next(telling, space.objections[0])


def _shortfall(explorer: Explorer, planner: Planner, notes: list[str]) -> Shortfall:
    closest = infeasible.leanest(explorer, planner.closest)
    if closest is None:
        raise (planner.errors or explorer.space.objections)[0]
    devices, freed = infeasible.fewest_devices(explorer)
    if freed:
        notes.append(f"{devices} devices do only if `parallel` and the split are left open.")
    elif devices is None:
        notes.append("More devices do not help. Try a shorter sequence or a smaller micro-batch.")
    leanest = plan_of(explorer.space, closest.candidate, closest.split)
    return Shortfall(closest.excess_bytes, leanest, devices)


def _framework_notes(best: Plan) -> Iterator[str]:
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

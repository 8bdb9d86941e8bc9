"""The searches of serving: a split, and the degrees, with the most throughput.

How batches form depends on every time before them, so no bound can rule a layout out. Each that is
tried is simulated on the scenario's own requests.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise, permutations
from math import comb, inf
from typing import Any, NamedTuple

from pipesim.errors import ScenarioError
from pipesim.model.divisors import divisors
from pipesim.outcome import judge
from pipesim.partition.split import counts_of
from pipesim.progress import Progress
from pipesim.scenario import Scenario
from pipesim.scenario.expect import parse_bounds
from pipesim.schedule.catalogue import entry_for
from pipesim.search.results import Effort, Plan, Plans, Shortfall
from pipesim.search.workers import Workers
from pipesim.serving.deployment import Deployment
from pipesim.serving.estimate import estimate
from pipesim.serving.resolve import lay_out_serving, with_split
from pipesim.serving.results import Served
from pipesim.simulation.layout import Layout
from pipesim.simulation.setup import Setup

_MOST_SPLITS = 48
"""Simulated for one choice of degrees. If there are no more than so many, all are."""
_PATIENCE = 6
"""Sizes of the last stage that are tried past the best one."""

Split = tuple[int, ...]


class Merit(NamedTuple):
    """Greater is better."""

    spare_bytes: float
    """Negative if it does not fit, and otherwise 0."""
    slack: float
    """Likewise: the sum of the shares by which it misses its bounds and its rate."""
    output_tokens_per_s: float


class _Best(NamedTuple):
    merit: Merit
    split: Split
    simulations: int
    is_exhaustive: bool


def prepared(scenario: Scenario) -> Setup:
    layout = lay_out_serving(scenario)
    if scenario.pipeline.split == "balanced":
        layout = with_split(layout, _best_split(layout).split)
    return _setup(layout)


def _setup(layout: Layout) -> Setup:
    """Its program is one forward pass, which holds the ties and the routes between the stages."""
    return Setup.of(layout, entry_for("1f1b").schedule(layout.partition.placement, 1, False))


def _merit(result: Served) -> Merit:
    if overflow := result.overflow:
        return Merit(min(overflow.capacity_bytes - overflow.peak_bytes, -1), -inf, 0.0)
    serving, slack = result.serving, 0.0
    for each in judge(result.scenario.expect, result):
        if not each.holds and isinstance(each.expected, str) and each.found is not None:
            missed = (b for b in parse_bounds(each.key, each.expected) if not b.holds(each.found))
            slack -= sum(abs(each.found - b.limit) / (abs(b.limit) or 1) + 1e-9 for b in missed)
    if serving.sustained is False:
        slack -= (result.deployment.serving.rate or 0) / (serving.max_requests_per_s or 1) - 1
    return Merit(0, slack, serving.output_tokens_per_s or 0.0)


def _best_split(layout: Layout, keeps_split: bool = False) -> _Best:
    """From the best of the engine's split and those with another end, move single blocks."""
    deployment, own = Deployment.of(layout), counts_of(layout.partition)
    blocks, stages = sum(own), len(own)
    tried: dict[Split, tuple[Merit, Served]] = {}

    def merit(split: Split) -> Merit:
        if split not in tried:
            other = with_split(layout, split)
            result = estimate(_setup(other), replace(deployment, partition=other.partition))
            tried[split] = _merit(result), replace(result, history=None)
        return tried[split][0]

    best, is_exhaustive = own, keeps_split or comb(blocks - 1, stages - 1) <= _MOST_SPLITS
    if is_exhaustive and not keeps_split:
        every = combinations(range(1, blocks), stages - 1)
        splits = (tuple(b - a for a, b in pairwise([0, *cuts, blocks])) for cuts in every)
        best = max([own, *splits], key=merit)
    elif not keeps_split:
        share = blocks // stages
        lighter, heavier = range(share, 0, -1), range(share + 1, blocks - stages + 2)
        # The last stage has the head, but it alone may be spared the wait for its host.
        for ends in (lighter, heavier)[: 1 + layout.job.engine.host_loop.on_every_stage]:
            # Any change regroups the requests, so one worse split says little of the next.
            for last in ends[: _MOST_SPLITS // 2]:
                best = max(best, _ending_in(last, blocks, stages), key=merit)
                if abs(last - best[-1]) > _PATIENCE and abs(last - share) > _PATIENCE:
                    break
    merit(best)
    while not is_exhaustive:
        moves = (each for each in _moves(best, tried[best][1]) if len(tried) < _MOST_SPLITS)
        if (better := next((each for each in moves if merit(each) > merit(best)), None)) is None:
            break
        best = better
    return _Best(merit(best), best, len(tried), is_exhaustive)


def _ending_in(last: int, blocks: int, stages: int) -> Split:
    """The first stage has the embedding's weights, so it is the last to get a spare block."""
    share, remainder = divmod(blocks - last, stages - 1)
    return *(share + (stage >= stages - 1 - remainder) for stage in range(stages - 1)), last


def _moves(split: Split, result: Served) -> Iterator[Split]:
    """Of one block. The most promising come first: from a busy or full stage, to an idle one."""
    serving = result.serving
    loads = [each.utilisation or each.weights_bytes for each in serving.stages]
    limiting = (serving.limiting_stage, serving.cache_limiting_stage)
    pairs = [pair for pair in permutations(range(len(split)), 2) if split[pair[0]] > 1]
    for giver, taker in sorted(pairs, key=lambda p: (p[0] not in limiting, loads[p[1]])):
        if giver in limiting or len(split) <= 4:
            yield tuple(n - (stage == giver) + (stage == taker) for stage, n in enumerate(split))


def plan(
    scenario: Scenario,
    top: int,
    improve: bool,
    memory_margin: float | None,
    workers: Workers,
    progress: Progress,
) -> Plans:
    """One plan for each choice of degrees, with its best split."""
    if memory_margin:
        message = "sets the margin in serving, since the cache takes all that is left. Use it."
        raise ScenarioError(message, "serving.memory_share")
    baseline = estimate(prepared(scenario)) if improve else None
    open_scenario = _opened(baseline) if baseline else scenario
    candidates = _candidates(open_scenario)
    found: dict[int, _Best] = {}
    with workers:
        for index, best in workers.as_finished(partial(_search, open_scenario), candidates):
            found[index] = best
            progress("planning", len(found), len(candidates))
    ranked = sorted(sorted(found), key=lambda index: found[index].merit, reverse=True)
    meeting = [index for index in ranked if not found[index].merit.slack]
    plans = []
    for index in meeting[:top] or ranked[:1]:
        split = {} if open_scenario.pipeline.stages else {"split": list(found[index].split)}
        chosen = open_scenario.updated(parallel=candidates[index], pipeline=split)
        plans.append(_plan(estimate(prepared(chosen)), baseline))
    result = Plans(
        plans=plans,
        baseline=_plan(baseline, None) if baseline else None,
        improves=improve,
        optimal=all(each.is_exhaustive for each in found.values()),
        lower_bound_s=None,
        effort=Effort(len(found), 0, len(found), 0, sum(b.simulations for b in found.values())),
        scenario=scenario,
        warnings=list(plans[0].estimate.warnings),
    )
    if overflow := plans[0].estimate.overflow:
        result.shortfall = Shortfall(
            overflow.peak_bytes - overflow.capacity_bytes, plans.pop(), None
        )
    elif not meeting:
        result.warnings.append("No layout meets the rate and the bounds. This one comes nearest.")
    return result


def _opened(stated: Served) -> Scenario:
    """With its devices, but without its degrees and its split."""
    return stated.scenario.updated(
        hardware={"count": stated.job.world_size},
        parallel=dict.fromkeys(("pipeline", "tensor", "expert", "expert_tensor")),
        pipeline=dict.fromkeys(("split", "stages")),
    )


def _candidates(scenario: Scenario) -> list[dict[str, Any]]:
    """The degrees that use every device, keep what is stated, and suit the model."""
    parallel, count = scenario.parallel, scenario.hardware.count
    if count is None and not (parallel.pipeline or parallel.states("tensor")):
        raise ScenarioError("is needed to choose the degrees. Add it.", "hardware.count")
    if count is None:
        count = lay_out_serving(scenario).job.world_size
    found, refusals = [], []
    for tensor in divisors(count):
        for expert in divisors(tensor):
            degrees = {"pipeline": count // tensor, "tensor": tensor, "expert": expert}
            if any(parallel.states(k) and getattr(parallel, k) != n for k, n in degrees.items()):
                continue
            try:
                lay_out_serving(scenario.updated(parallel=degrees))
                found.append(degrees)
            except ScenarioError as refusal:
                refusals.append(refusal)
    if not found:
        lay_out_serving(scenario)  # if what is stated is at fault, this says how
        raise refusals[0]
    return found


def _search(scenario: Scenario, degrees: dict[str, Any]) -> _Best:
    is_stated = bool(scenario.pipeline.stages) or scenario.pipeline.split not in (None, "balanced")
    return _best_split(lay_out_serving(scenario.updated(parallel=degrees)), is_stated)


def _plan(result: Served, baseline: Served | None) -> Plan:
    job, parallel = result.job, result.job.parallel
    against = baseline and baseline.tokens_per_s
    return Plan(
        serving=result.serving,
        step_time_s=result.step_time_s,
        mfu=None,
        fits=result.fits,
        peak_memory_bytes=result.peak_memory_bytes,
        headroom_bytes=min(
            (each.capacity_bytes or 0) - (each.peak_memory_bytes or 0) for each in result.devices
        ),
        devices=job.world_size,
        idle_devices=0,
        pipeline=job.pipeline_ranks,
        tensor=parallel.tensor,
        context=1,
        data=1,
        expert=parallel.expert,
        expert_tensor=parallel.expert_tensor,
        zero=0,
        shard=None,
        sequence=False,
        micro_batch_size=1,
        batches_per_step=1,
        recompute="none",
        recompute_modules=[],
        overlap=[],
        schedule="continuous batching",
        chunks=1,
        split=list(counts_of(result.setup.partition)),
        placement=list(range(job.pipeline_ranks)),
        speedup=result.tokens_per_s / against if result.tokens_per_s and against else None,
        scenario=result.scenario,
        estimate=result,
    )

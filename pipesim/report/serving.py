"""What a serving run says, in a few lines and tables. The terminal and the page share them."""

from collections.abc import Iterator
from typing import Any

from pipesim.report.spans import rows
from pipesim.report.summary import Fact, hardware
from pipesim.report.tables import Table, tabulate
from pipesim.report.text import count, layer_ranges, one_line, quantity
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.search.advice import serving_speedups
from pipesim.search.results import SERVING_FIGURES, Plan
from pipesim.serving import timeline
from pipesim.serving.results import Served, ServingEstimate
from pipesim.simulation.overflow import as_options

MOST_LISTED_BATCHES = 5000
_FULL = 0.85
"""A stage that is busy for this share of the run, or a cache this full, limits it."""


def throughput(result: Served) -> Fact:
    serving = result.serving
    if not (rate := serving.output_tokens_per_s):
        return Fact("Throughput", "none", "no request can be served")
    factor = max(each.time_factor for each in result.validation)
    likely = f"likely {quantity(rate / factor)} to {quantity(rate * factor)}"
    return Fact("Throughput", f"{quantity(rate)} output tokens/s", likely)


def room(result: Served) -> str:
    """An engine's cache takes whatever the weights leave, so a peak would say little."""
    index = result.serving.cache_limiting_stage or 0
    stage = result.serving.stages[index]
    weights, cache = format_bytes(stage.weights_bytes), format_bytes(stage.cache_bytes)
    return f"{weights} of weights leave {cache} of KV cache on stage {index}"


def rates(result: Served) -> Iterator[Fact]:
    serving = result.serving
    for label, name in (("First token", "ttft"), ("Each token", "tpot")):
        if (mean_s := getattr(serving, f"{name}_s")) is not None:
            tails = (
                f"p{p} {format_seconds(getattr(serving, f'{name}_p{p}_s'))}" for p in (50, 90, 99)
            )
            yield Fact(label, f"mean {format_seconds(mean_s)}", ", ".join(tails))
    if serving.requests_per_s and serving.sustained is not False:
        yield Fact("Rate", f"{quantity(serving.requests_per_s)} requests/s")
    if serving.sustained is False:
        most = f"at most about {serving.max_requests_per_s:.3g} requests/s"
        yield Fact("Rate", "NOT SUSTAINED", most, "bad")
    if cost := serving.cost_per_million_tokens:
        yield Fact("Cost", quantity(cost), "for a million output tokens")


def advice(result: Served) -> Iterator[Fact]:
    serving, history = result.serving, result.history
    if history is None:
        return
    yield Fact("Bottleneck", " ".join(_bottleneck(result)))
    for remedy in serving_speedups(result) if serving.sustained is False else ():
        gain = (remedy.output_tokens_per_s or 0) / (serving.output_tokens_per_s or 1) - 1
        yield Fact("Try", f"{gain:.0%} more", remedy.speed, paste=as_options(remedy.changes))
    held = f"{history.peak_cache_share:.0%} used at most, by up to"
    detail = f"{held} {count(serving.peak_running, 'request')}, "
    detail += count(serving.preemptions, "preemption")
    yield Fact("KV cache", count(serving.cache_tokens, "token"), detail)


def _bottleneck(result: Served) -> Iterator[str]:
    serving, history, times = result.serving, result.history, result.deployment.times
    assert history
    stage, last = serving.limiting_stage or 0, len(serving.stages) - 1
    share = serving.stages[stage].utilisation or 0.0
    in_flight = history.trips_s / history.duration_s
    if share >= _FULL or not last:
        yield f"Stage {stage} is busy {share:.0%} of the time."
    else:
        yield (
            f"No stage is full: the busiest is stage {stage}, at {share:.0%}. On average "
            f"{in_flight:.1f} batches are in flight, and a token waits for its batch's whole trip."
        )
    flights = history.flights
    tokens = max(1, round(flights.tokens @ flights.busy_s[stage] / history.busy_s[stage]))
    if times.transfer_s(stage, tokens)[0] > times.stages[stage].tokens_s(tokens):
        yield f"Stage {stage} waits for its link to the next."
    elif stage == last > 0 and result.job.engine.host_loop.on_every_stage:
        yield "The last stage also has the head and the sampling."
    elif stage == last > 0:
        yield "The last stage also has the head, the sampling and the host's work."
    elif stage < last and result.job.engine.host_loop.on_every_stage:
        decodes = round(flights.steps @ flights.decodes / history.batches)
        share = history.batches * times.host.turn_s(decodes) / history.busy_s[stage]
        yield f"Stage {stage} waits for its host in every batch, for {share:.0%} of its busy time."
    if serving.peak_waiting and history.peak_cache_share >= _FULL:
        yield f"Requests wait for the KV cache, which stage {serving.cache_limiting_stage} limits."


def layout(result: Served) -> str:
    """Such as `1 x h100-sxm, vLLM, 1,000 requests of 1,024 + 256 tokens, 2 a second`."""
    serving = result.deployment.serving
    requests = count(serving.request_count, "request")
    requests += f" of {serving.prompt_tokens:,} + {serving.output_tokens:,} tokens"
    load = f"{serving.rate:g} a second" if serving.rate else "all at once"
    load = f"{serving.concurrency:,} at a time" if serving.concurrency else load
    return one_line(f"{hardware(result)}, {result.job.engine.title}, {requests}, {load}")


def stages(result: Served) -> Table:
    return tabulate(
        {
            "stage": index,
            "layers": ", ".join(layer_ranges(stage.layers)),
            "weights_bytes": stage.weights_bytes,
            "cache_bytes": stage.cache_bytes,
            "peak_cache_bytes": stage.peak_cache_bytes,
            "utilisation": stage.utilisation,
        }
        for index, stage in enumerate(result.serving.stages)
    )


def figures(serving: ServingEstimate | None) -> dict[str, Any]:
    return {name: getattr(serving, name, None) for name in SERVING_FIGURES}


def plan_row(plan: Plan) -> dict[str, Any]:
    return {
        **figures(plan.serving),
        "speedup": plan.speedup and f"{plan.speedup:.3f}x",
        "pipeline": plan.pipeline,
        "tensor": plan.tensor,
        "expert": plan.expert if plan.expert > 1 else None,
    }


def request_records(result: Served) -> list[dict[str, Any]]:
    if not (history := result.history):
        return []
    names = ("prompt_tokens", "output_tokens", "sent_s", "first_token_s", "last_token_s")
    table = rows(*(getattr(history, name) for name in names))
    return [{"request": n, **dict(zip(names, row, strict=True))} for n, row in enumerate(table)]


def batch_records(result: Served) -> list[dict[str, Any]]:
    return [each._asdict() for each in spans_of(result, MOST_LISTED_BATCHES)]


def spans_of(result: Served, most_batches: int) -> list[timeline.BatchSpan]:
    history = result.history
    return timeline.spans(result.deployment, history, most_batches) if history else []


def shown_part(result: Served, spans: list[timeline.BatchSpan]) -> str:
    shown, batches = spans[-1].batch + 1, result.serving.batches
    if shown >= batches:
        return f"all {count(batches, 'batch', 'batches')}"
    return f"{shown:,} of {batches:,} batches, from the middle of the run"

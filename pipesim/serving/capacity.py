"""The rate of requests that a deployment can sustain, which a short run does not show."""

import numpy as np

from pipesim.serving.deployment import Deployment
from pipesim.serving.history import History
from pipesim.serving.workload import workload_of

_WAVES, _LEAST_REQUESTS, _MOST_REQUESTS = 8, 256, 20_000
"""A long run fills the system so many times over, so that its start and end count for little."""


def max_requests_per_s(deployment: Deployment, history: History) -> float | None:
    """None if there is no `rate`, or if the run itself shows that it is sustained."""
    rate, stages = deployment.serving.rate, deployment.partition.devices
    if not rate or _is_plainly_steady(history):
        return None
    flood = _long_run(deployment, None)
    most = max(_backlogged_rate(flood, 0.0), len(flood.sent_s) / flood.duration_s)
    if not most / stages < rate < most:
        return most
    # A flood fills the batches evenly. Requests that come one by one crowd into the batch that
    # follows the longest wait, and a pipeline of unequal batches answers fewer.
    paced = history if len(history.sent_s) >= len(flood.sent_s) else _long_run(deployment, rate)
    flights, last_sent_s = paced.flights, paced.sent_s[-1]
    unqueued_s = flights.start_s[(flights.waiting == 0) & (flights.start_s < last_sent_s)]
    if (since_s := unqueued_s.max(initial=0)) > last_sent_s / 2:
        return most
    return min(most, _backlogged_rate(paced, since_s))


def _is_plainly_steady(history: History) -> bool:
    """Whether the run is far longer than any request, and late ones waited no longer than early."""
    latency_s = history.latency_s
    if len(latency_s) < 40 or history.sent_s[-1] < 20 * latency_s.max():
        return False
    _, early_s, _, late_s = (each.mean() for each in np.array_split(latency_s, 4))
    return bool(late_s < 1.2 * early_s)


def _long_run(deployment: Deployment, rate: float | None) -> History:
    serving, pool = deployment.serving, deployment.pool
    held = pool.blocks // pool.blocks_for(serving.longest_tokens)
    at_once = min(held, deployment.limits[1] * deployment.partition.devices)
    count = min(max(_WAVES * at_once, _LEAST_REQUESTS), _MOST_REQUESTS)
    longer = serving.model_copy(update={"rate": rate, "requests": count})
    return History.of(deployment.server(workload_of(longer, deployment.job.seed)))


def _backlogged_rate(history: History, since_s: float) -> float:
    """Requests' worth of tokens a second, from then until the queue is empty for good."""
    flights = history.flights
    until_s = flights.end_s[flights.waiting > 0].max(initial=0)
    until_s = until_s if until_s > since_s else history.duration_s
    within_s = flights.end_s.clip(since_s, until_s) - flights.start_s.clip(since_s, until_s)
    steps = flights.steps * within_s / (flights.end_s - flights.start_s)
    return float(steps @ flights.samples / history.output_tokens.mean() / (until_s - since_s))

"""Running a deployment, and reading the answers off its history."""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np

from pipesim.engine.workload import Timeline
from pipesim.ops.tensors import Array
from pipesim.scenario.units import format_bytes
from pipesim.serving.accuracy import validations
from pipesim.serving.capacity import max_requests_per_s
from pipesim.serving.deployment import Deployment, StageMemory
from pipesim.serving.history import History
from pipesim.serving.results import Served, ServingDevice, ServingEstimate, ServingStage
from pipesim.simulation.estimate import DeviceEstimate, FindRemedies, StageEstimate, no_remedies
from pipesim.simulation.overflow import Overflow, Remedy
from pipesim.simulation.setup import Setup

SCOPE_NOTE = "Serving is one replica, with no prefix caching, speculation or disaggregation."
_PERCENTILES = (50, 90, 99)
_HOUR_S = 3600


def estimate(
    setup: Setup, deployment: Deployment | None = None, find_remedies: FindRemedies = no_remedies
) -> Served:
    job, deployment = setup.job, deployment or Deployment.of(setup.layout)
    history = History.of(deployment.server()) if deployment.fits else None
    serving = _serving(deployment, history)
    timeline = setup.program.run()
    devices = list(_devices(setup, timeline, deployment, history, serving))
    busy_s = history.busy_s if history else [0.0] * len(devices)
    remedies = partial(find_remedies, setup)
    notes = [SCOPE_NOTE]
    if job.framework is not job.engine:
        notes.insert(0, f"The engine is {job.engine.title}. Set `runtime.framework` for another.")
    return Served(
        serving=serving,
        step_time_s=history.trips_s / history.batches if history else deployment.times.lone_trip_s,
        latency_s=float(history.latency_s.mean()) if history else None,
        samples_per_s=serving.requests_per_s,
        tokens_per_s=serving.output_tokens_per_s,
        mfu=None,
        bubble_fraction=max(0.0, 1 - fmean(busy_s) / history.duration_s) if history else 1.0,
        parameters=deployment.costs.graph.parameters,
        fits=history is not None,
        overflow=None if history else _no_room(deployment, devices[deployment.tightest], remedies),
        days=None,
        cost=None,
        cost_per_step=None,
        validation=validations(deployment),
        ties=setup.layout.ties(setup.program),
        devices=devices,
        stages=[
            StageEstimate(rank, each.layers, busy_s[rank] / (serving.batches or 1), 0.0, 0.0, None)
            for rank, each in enumerate(serving.stages)
        ],
        step_time_spread=None,
        notes=notes,
        warnings=[*setup.layout.warnings, *_overload(deployment, serving)],
        scenario=job.scenario,
        setup=setup,
        timeline=timeline,
        deployment=deployment,
        history=history,
    )


def _serving(deployment: Deployment, history: History | None) -> ServingEstimate:
    pool, longest = deployment.pool, deployment.serving.longest_tokens
    held = pool.blocks / pool.blocks_for(longest)
    page_tokens = ceil(longest / pool.block_tokens) * pool.block_tokens
    stages = []
    for rank, stage in enumerate(deployment.partition.stages):
        pool_bytes = held * deployment.request_bytes(rank)
        stages.append(
            ServingStage(
                [layer.name for layer in stage.layers],
                deployment.memory[rank].weights_bytes,
                round(pool_bytes),
                round(pool_bytes * history.peak_cache_share) if history else 0,
                history.busy_s[rank] / history.duration_s if history else None,
            )
        )
    return ServingEstimate(
        cache_tokens=round(held * page_tokens),
        cache_limiting_stage=deployment.tightest,
        stages=stages,
        **(_figures(deployment, history) if history else {}),
    )


def _figures(deployment: Deployment, history: History) -> dict[str, Any]:
    job, rate, tokens_per_s = deployment.job, deployment.serving.rate, history.output_tokens_per_s
    most = max_requests_per_s(deployment, history)
    price = job.hardware.price_per_hour
    return {
        "output_tokens_per_s": tokens_per_s,
        "requests_per_s": len(history.sent_s) / history.duration_s,
        **_distribution("ttft", history.ttft_s),
        **_distribution("tpot", history.tpot_s),
        "duration_s": history.duration_s,
        "batches": history.batches,
        "peak_running": int(history.flights.running.max()),
        "peak_waiting": int(history.flights.waiting.max()),
        "preemptions": history.preemptions,
        "sustained": rate and (most is None or rate < most),
        "max_requests_per_s": most,
        "cost_per_million_tokens": price and 1e6 * price * job.world_size / _HOUR_S / tokens_per_s,
        "limiting_stage": int(np.argmax(history.busy_s)),
    }


def _distribution(name: str, times_s: Array) -> dict[str, float]:
    if not times_s.size:
        return {}
    values = zip(_PERCENTILES, np.percentile(times_s, _PERCENTILES).tolist(), strict=True)
    return {f"{name}_s": float(times_s.mean()), **{f"{name}_p{p}_s": each for p, each in values}}


def _overload(deployment: Deployment, serving: ServingEstimate) -> Iterator[str]:
    if serving.sustained is False:
        yield (
            f"A rate of {deployment.serving.rate:g} requests a second cannot be sustained: this "
            f"system answers at most about {serving.max_requests_per_s:.3g}. The queue grows for "
            "as long as requests come, so the latencies hold only for this many of them."
        )


def _devices(
    setup: Setup,
    timeline: Timeline,
    deployment: Deployment,
    history: History | None,
    serving: ServingEstimate,
) -> Iterator[DeviceEstimate]:
    """Where nothing can run, the peak is what one request would need."""
    in_flight = history.peak_in_flight if history else 0
    for rank, (memory, stage) in enumerate(zip(deployment.memory, serving.stages, strict=True)):
        cache_bytes = stage.peak_cache_bytes if history else deployment.request_bytes(rank)
        held = {
            "weights": memory.weights_bytes,
            "kv_cache": cache_bytes,
            "activations": memory.activations_bytes,
        }
        yield ServingDevice(
            rank=rank,
            busy_s=history.busy_s[rank] if history else 0.0,
            peak_in_flight=in_flight,
            peak_memory_bytes=sum(held.values()),
            capacity_bytes=memory.usable_bytes,
            peak_by_kind_bytes=held,
            setup=setup,
            timeline=timeline,
        )


def _no_room(
    deployment: Deployment, device: DeviceEstimate, find_remedies: Callable[[], list[Remedy]]
) -> Overflow:
    memory: StageMemory = deployment.memory[device.rank]
    serving, need = deployment.serving, format_bytes(deployment.request_bytes(device.rank))
    if memory.room_bytes <= 0:
        reason = (
            f"Stage {device.rank} has no room for a KV cache: its weights take "
            f"{format_bytes(memory.weights_bytes)} and a batch's activations "
            f"{format_bytes(memory.activations_bytes)}, of the {format_bytes(memory.usable_bytes)} "
            "that the engine may use."
        )
    else:
        reason = (
            f"A request of {serving.longest_tokens + 1:,} tokens can never fit: its KV cache takes "
            f"{need} on stage {device.rank}, which has room for {format_bytes(memory.room_bytes)}."
        )
    holders = dict(sorted((device.peak_by_kind_bytes or {}).items(), key=lambda each: -each[1]))
    action = "admitting a request" if memory.room_bytes > 0 else "loading the model"
    sizes = (sum(holders.values()), memory.usable_bytes, holders)
    return Overflow(device.rank, 0.0, action, *sizes, find_remedies, reason)

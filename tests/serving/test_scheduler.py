"""The scheduler's batches, checked by bookkeeping of the test's own, and the skipping of steps."""

import random
from functools import cache

import numpy as np
import pytest
from serving_kit import ENGINES, served_8b

import pipesim
from pipesim.search.prepare import prepare
from pipesim.serving.deployment import Deployment
from pipesim.serving.history import History
from pipesim.serving.pipeline import Flight, StageQueues
from pipesim.serving.replay import batches
from pipesim.serving.scheduler import BlockPool
from pipesim.serving.workload import RequestStream


@cache
def setup_of(engine, stages=1, tokens=64, requests=64):
    limits = {"serving__max_batch_tokens": tokens, "serving__max_batch_requests": requests}
    return prepare(
        pipesim.load(served_8b(runtime__framework=engine, parallel__pipeline=stages, **limits))
    )


def at_once(*lengths):
    return RequestStream(*map(list, zip(*lengths, strict=True)), [0.0] * len(lengths))


def shapes(found):
    return [[piece[:3] for piece in batch.pieces] for batch in found]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", [[(0, 0, 5), (1, 0, 3)], [(0, 5, 1), (1, 3, 3)], [(1, 6, 1)]]),
        ("sglang", [[(0, 0, 5), (1, 0, 3)], [(1, 3, 3)], [(0, 5, 1), (1, 6, 1)]]),
        ("tensorrt-llm", [[(0, 0, 5)], [(0, 5, 1), (1, 0, 6)], [(1, 6, 1)]]),
    ],
)
def test_each_engine_fills_a_batch_in_its_own_way(engine, expected):
    assert shapes(batches(setup_of(engine, tokens=8), at_once((5, 2), (6, 2)))) == expected


@pytest.mark.parametrize(("engine", "returned"), [("vllm", [0, 0, 0]), ("tensorrt-llm", [0, 1, 2])])
def test_whether_chunks_follow_each_other_down_the_pipeline(engine, returned):
    found = batches(setup_of(engine, stages=4, tokens=8), at_once((24, 1)))
    assert [batch.returned for batch in found] == returned


def test_the_last_admitted_is_preempted_and_recomputes_its_output():
    found = batches(setup_of("vllm"), at_once((3, 6), (3, 6)), BlockPool(3, 4))
    assert [batch.preempted for batch in found if batch.preempted] == [[1]]
    second = [piece[1:3] for batch in found for piece in batch.pieces if piece.request == 1]
    assert second == [(0, 3), (3, 1), (0, 5), (5, 1), (6, 1), (7, 1)]


def test_the_victim_may_be_in_another_batch():
    """Each request has a batch to itself, and the first needs a block when there is none."""
    found = batches(setup_of("vllm", stages=2, tokens=4), at_once((4, 9), (1, 9)), BlockPool(3, 4))
    assert {request for batch in found for request in batch.preempted} == {1}
    assert [p.start for batch in found for p in batch.pieces if p.request == 0] == [
        0,
        *range(4, 12),
    ]


def test_the_victim_may_be_half_way_through_its_prompt():
    found = batches(setup_of("vllm", tokens=4), at_once((3, 4), (12, 1)), BlockPool(4, 4))
    assert [batch.preempted for batch in found if batch.preempted] == [[1]]


def test_sglang_retracts_only_outputs_past_what_it_reserves():
    def preemptions(output):
        server = Deployment.of(setup_of("sglang").layout).server(
            at_once((4, output), (4, output)), BlockPool(8300, 1)
        )
        return History.of(server).preemptions

    assert (preemptions(4096), preemptions(4200)) == (0, 1)


def random_case(seed, longest_output):
    rng = random.Random(seed)
    stages, count = rng.choice([1, 2, 4]), rng.randint(1, 24)
    limits = rng.choice([(8, 64), (64, 4), (64, 64)])
    prompts = [rng.randint(1, 40) for _ in range(count)]
    outputs = [rng.randint(1, longest_output) for _ in range(count)]
    sent_s = rng.choice(
        [[0.0] * count, [0.0] * min(count, 3), sorted(5 * rng.random() for _ in prompts)]
    )
    pool = BlockPool(0, rng.choice([1, 4, 16]))
    if rng.random() < 0.5:
        pool = BlockPool(0, 4, rng.randint(0, 2), 3, rng.choice([6, 50]), rng.random() < 0.5)
    need = pool.blocks_for(max(map(int.__add__, prompts, outputs)) - 1)
    pool = pool._replace(blocks=need * rng.choice([1, 2, 3, 50]))
    return (
        setup_of(ENGINES[seed % 3], stages, *limits),
        RequestStream(prompts, outputs, sent_s),
        pool,
    )


@pytest.mark.parametrize("seed", range(60))
def test_every_token_is_computed_in_order_within_the_limits(seed):
    setup, workload, pool = random_case(seed, 30)
    admitted = []
    cached, held, sampled_in, generated = {}, {}, {}, [0] * len(workload.prompt_tokens)
    for number, batch in enumerate(batches(setup, workload, pool)):
        for request in batch.preempted:
            going_on = [each for each in admitted if generated[each] < workload.output_tokens[each]]
            assert request == going_on[-1]
            admitted.remove(request)
        for request in batch.preempted + batch.finished:
            del cached[request], held[request]
        for request, start, tokens, samples in batch.pieces:
            known = workload.prompt_tokens[request] + generated[request]
            final = workload.prompt_tokens[request] + workload.output_tokens[request] - 1
            # No output here is so long that SGLang would reserve only a part of it.
            blocks = pool.blocks_for(known if setup.job.engine.name == "vllm" else final)
            assert start == cached.get(request, 0)
            admitted += [request] * (start == 0)
            assert sampled_in.get(request, -1) < batch.returned
            cached[request], held[request] = start + tokens, blocks
            assert samples == (start + tokens == known)
            if samples:
                sampled_in[request], generated[request] = number, generated[request] + 1
        assert sum(held.values()) <= pool.blocks
        assert number - batch.returned < setup.job.pipeline_ranks
        assert len(batch.pieces) <= setup.job.serving.max_batch_requests
        if any(piece.tokens > 1 for piece in batch.pieces):
            assert sum(piece.tokens for piece in batch.pieces) <= setup.job.serving.max_batch_tokens
    assert generated == workload.output_tokens


@pytest.mark.parametrize("seed", range(36))
def test_skipping_steps_changes_no_time(seed):
    setup, workload, pool = random_case(seed, 200)
    deployment = Deployment.of(setup.layout)
    quick, slow = (deployment.server(workload, pool) for _ in range(2))

    def check_sums(slot, flight):
        lengths = [slot.cached(request) for *_, request in slot.due]
        assert slot.keys - slot.size == sum(lengths)
        if slot.decodes and (window := pool.window):
            seen = ((n - 1) % window + 1 if pool.is_chunked else min(n, window) for n in lengths)
            assert slot.local_keys - slot.widening == sum(seen)

    slow.watcher = check_sums
    found, expected = History.of(quick), History.of(slow)
    assert (found.batches, found.preemptions) == (expected.batches, expected.preemptions)
    for name in ("first_token_s", "last_token_s", "busy_s"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-9)
    assert quick.scheduler.free_blocks == slow.scheduler.free_blocks == pool.blocks


@pytest.mark.parametrize("seed", range(30))
def test_a_leap_ends_where_single_steps_do(seed):
    rng = random.Random(seed)
    stages, until_s = rng.randint(1, 4), rng.choice([float("inf"), 300.0])
    legs = [
        [(stage, rng.uniform(0.5, 1), rng.uniform(0, 0.01), 0.1) for stage in range(stages)]
        for _ in range(rng.randint(1, stages))
    ]
    ends = []
    for leaps in (True, False):
        pipeline, flights = StageQueues(stages), [Flight(each, 0.0, 400) for each in legs]
        pipeline.send(flights)
        pipeline.circulate(flights, until_s) if leaps else pipeline.send(flights * 401, until_s)
        ends.append([*pipeline.free_s, *(x for each in flights for x in (each.back_s, each.step))])
    assert ends[0] == pytest.approx(ends[1], rel=1e-9)


def test_a_long_run_of_steps_is_not_taken_one_by_one(monkeypatch):
    taken, send = [], StageQueues.send

    def counting(self, flights, *until_s):
        return send(self, (taken.append(1) or each for each in flights), *until_s)

    monkeypatch.setattr(StageQueues, "send", counting)
    lengths = {"serving__output_tokens": 50_000, "serving__prompt_tokens": 8000}
    result = pipesim.estimate(served_8b(parallel__pipeline=2, serving__requests=4, **lengths))
    assert result.serving.batches > 99_000
    assert len(taken) < 2000

"""The scheduler's sums and heaps make the batches that vLLM's rules make, request by request."""

import random
from dataclasses import dataclass
from itertools import count

import pytest
from serving_kit import served_8b

import pipesim
from pipesim.search.prepare import prepare
from pipesim.serving.replay import batches
from pipesim.serving.scheduler import BlockPool
from pipesim.serving.workload import RequestStream


@dataclass(eq=False)
class Request:
    index: int
    known: int
    end: int
    cached: int = 0
    blocks: int = 0
    back_in_turn: int = 0
    decodes: bool = False


class PlainVllm:
    def __init__(self, prompts, outputs, stages, budget, limit, pool):
        lengths = enumerate(zip(prompts, outputs, strict=True))
        self.waiting = [Request(n, prompt, prompt + output) for n, (prompt, output) in lengths]
        self.running, self.stages, self.budget, self.limit = [], stages, budget, limit
        self.pool = pool

    def __iter__(self):
        for turn in count():
            self.turn, self.batch, queued = turn, [], len(self.waiting)
            self.running = [r for r in self.running if r.known < r.end or r.back_in_turn > turn]
            if not (self.running or queued):
                return
            for request in [r for r in self.running if r.decodes and r.back_in_turn == turn]:
                while request in self.running and not self.allocates(request):
                    self.preempt()
                if request in self.running:
                    self.take(request)
            if len(self.waiting) == queued:
                self.prefill()
            if self.batch:
                yield sorted(self.batch)

    def room(self):
        return self.budget - sum(tokens for *_, tokens in self.batch)

    def allocates(self, request):
        need = self.pool.blocks_for(request.known)
        if need + sum(r.blocks for r in self.running if r is not request) > self.pool.blocks:
            return False
        request.blocks = need
        return True

    def take(self, request):
        tokens = min(self.room(), request.known - request.cached)
        self.batch.append((request.index, request.cached, tokens))
        request.cached += tokens
        request.decodes = request.cached == request.known
        if request.decodes:
            request.known, request.back_in_turn = request.known + 1, self.turn + self.stages

    def preempt(self):
        self.running.remove(victim := [r for r in self.running if r.known < r.end][-1])
        victim.cached, victim.decodes = 0, False
        self.waiting.insert(0, victim)

    def prefill(self):
        for request in self.running:
            if not request.decodes and self.room():
                self.take(request)
        while self.waiting and self.room() and len(self.running) < self.limit:
            if self.waiting[0].back_in_turn > self.turn or not self.allocates(self.waiting[0]):
                return
            self.running.append(self.waiting.pop(0))
            self.take(self.running[-1])


@pytest.mark.parametrize(("stages", "budget", "limit"), [(1, 8, 64), (2, 64, 4), (5, 16, 64)])
def test_the_batches_are_the_same(stages, budget, limit):
    limits = {"serving__max_batch_tokens": budget, "serving__max_batch_requests": limit}
    setup, preemptions = prepare(pipesim.load(served_8b(parallel__pipeline=stages, **limits))), 0
    for draw in map(random.Random, range(12)):
        prompts, outputs = ([draw.randint(1, 30) for _ in range(12)] for _ in range(2))
        pool = BlockPool(0, draw.choice([1, 4, 16]))
        pool = pool._replace(blocks=pool.blocks_for(60) * draw.choice([1, 2, 4]))
        found = batches(setup, RequestStream(prompts, outputs, [0.0] * 12), pool)
        expected = list(PlainVllm(prompts, outputs, stages, budget, limit, pool))
        assert [sorted(piece[:3] for piece in batch.pieces) for batch in found] == expected
        preemptions += sum(len(batch.preempted) for batch in found)
    assert preemptions > 10

"""Continuous batching over a paged KV cache. The scheduler knows tokens and blocks, and no times.

A pipeline has one slot for each stage, and each slot has at most one batch in flight. A request
decodes in the slot that carried the end of its prompt, since its next token waits for that batch to
come back. Nothing balances the slots.

A slot keeps sums over its requests, so a decode step costs the same however many there are.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from pipesim.frameworks.serving_engine import Rules


class Request:
    __slots__ = (
        *("admission", "cached", "final", "first_token_s", "growth", "index", "is_widening"),
        *("joined", "known", "last_token_s", "local_keys", "prompt", "reserved", "sent_s"),
    )
    reserved: int
    """The tokens that it got blocks for at admission."""
    joined: int
    growth: int
    local_keys: int
    is_widening: bool
    """The slot's step when it joined, and what it adds to the slot's sums."""

    def __init__(self, index: int, prompt: int, output: int, sent_s: float):
        self.index, self.prompt, self.sent_s = index, prompt, sent_s
        self.known = prompt
        """What a prefill must compute: the prompt and, after a preemption, the output so far."""
        self.cached = 0
        """Tokens in the cache. While it decodes, as of when it joined its slot."""
        self.final = prompt + output - 1
        """Tokens in the cache when it ends."""
        self.admission = 0
        """Its place in the order of admission, from 1."""
        self.first_token_s = self.last_token_s = 0.0


class BlockPool(NamedTuple):
    """The KV cache. Every stage has the same blocks, each for its own layers.

    Where some layers see only a window, they keep only that. A page of tokens then takes several
    blocks, in the proportion of the two kinds of layer.
    """

    blocks: int
    block_tokens: int
    full_blocks: int = 1
    local_blocks: int = 0
    window: int = 0
    is_chunked: bool = False
    """Whether the window starts anew at each multiple of its length, rather than sliding."""

    @property
    def window_pages(self) -> int:
        """A window seldom starts where a page does."""
        return -(-self.window // self.block_tokens) + 1

    def blocks_for(self, tokens: int) -> int:
        pages = -(-tokens // self.block_tokens)
        local = self.local_blocks and self.local_blocks * min(pages, self.window_pages)
        return self.full_blocks * pages + local


Chunk = tuple[Request, int, int]
"""A part of a prompt: its request, how many tokens precede it, and how many it has."""


class BatchSlot:
    """The requests that decode together, and the batch that they are in."""

    def __init__(self, block_tokens: int):
        self.size = self.steps = 0
        self.keys = self.local_keys = 0
        """What its requests read in their next step, in a layer that sees all and in a window."""
        self.widening = 0
        """How many of them see one more key in the window at each step."""
        self.growth = [0] * block_tokens
        """The blocks that a step takes, by the step's number modulo a page's length."""
        self.due: list[tuple[int, int, Request]] = []
        """A heap of all its requests, by the step at which each ends or changes its growth."""
        self.unfinished: Request | None = None
        """A prompt that was cut, where only this slot may go on with it."""
        self.evicted: list[Request] = []
        """Those that were preempted while a token of theirs is on its way in this slot."""
        self.chunks: list[Chunk] = []
        self.decodes = self.tokens = self.samples = 0
        """These four describe the batch in flight."""

    def blocks_over(self, steps: int) -> int:
        growth = self.growth
        pages, rest = divmod(steps, len(growth))
        start = self.steps % len(growth)
        return pages * sum(growth) + sum((growth + growth)[start : start + rest])

    def cached(self, request: Request) -> int:
        return request.cached + self.steps - request.joined


class Scheduler:
    def __init__(self, rules: Rules, pool: BlockPool, stages: int, tokens: int, requests: int):
        """`tokens` and `requests` are the engine's limits. Each request must fit the pool alone."""
        self.rules, self.pool, self.budget = rules, pool, tokens
        self.slots = [BatchSlot(pool.block_tokens) for _ in range(stages)]
        self.slot_limit = (
            max(1, requests // stages) if rules.request_limit == "divided" else requests
        )
        self.running_limit = requests * stages if rules.request_limit == "each" else requests
        self.waiting: deque[Request] = deque()
        self.unfinished: Request | None = None
        """A prompt that was cut, where any slot may go on with it."""
        self.free_blocks = pool.blocks
        self.running = self.admissions = 0
        self.preempted: list[int] = []
        """The index of each request that lost its blocks, as often as it did."""
        self.grows = False
        """Whether any request has yet taken blocks beyond those of its admission."""
        self._refusals = 0
        """Slots that have turned the queue's head away since anything last changed."""

    @property
    def is_settled(self) -> bool:
        """Whether slots that only decode will go on so, until a request arrives or ends."""
        return not self.unfinished and (not self.waiting or self._refusals >= len(self.slots))

    def submit(self, requests: list[Request]) -> None:
        if not self.waiting:
            self._refusals = 0
        self.waiting.extend(requests)

    def fill(self, slot: BatchSlot) -> None:
        """Make the slot's next batch, which may be empty. Its last one must be back."""
        slot.chunks = []
        slot.decodes = slot.tokens = slot.samples = 0
        if self.rules.mixes_phases:
            has_preempted = slot.size and self._decode(slot)
            if not has_preempted and (self.waiting or self.unfinished or slot.unfinished):
                self._prefill(slot)
        else:
            self._prefill(slot)
            if slot.size and not slot.chunks:
                self._decode(slot)

    def collect(self, slot: BatchSlot, now_s: float) -> int:
        """Take in the tokens of the slot's batch. Returns how many requests that ended."""
        running, due = self.running, slot.due
        while due and due[0][0] <= slot.steps:
            request = heappop(due)[2]
            self._leave(slot, request)
            self._go_on(slot, request, now_s)
        for request, start, count in slot.chunks:
            if start + count == request.known:
                request.first_token_s = request.first_token_s or now_s
                self._go_on(slot, request, now_s)
        while slot.evicted:
            request, self._refusals = slot.evicted.pop(), 0
            request.first_token_s = request.first_token_s or now_s
        return running - self.running

    def safe_steps(self) -> int:
        """How many steps every slot can take without using up the blocks."""
        each_page = sum([sum(slot.growth) for slot in self.slots]) if self.grows else 0
        return self.free_blocks // each_page * self.pool.block_tokens if each_page else 2**62

    def advance(self, slot: BatchSlot, steps: int) -> None:
        """Book so many decode steps of all the slot's requests."""
        if self.grows:
            self.free_blocks -= slot.blocks_over(steps)
        slot.steps += steps
        slot.keys += steps * slot.size
        slot.local_keys += steps * slot.widening

    def _decode(self, slot: BatchSlot) -> bool:
        """Returns whether it had to preempt."""
        preemptions = len(self.preempted)
        while slot.growth[slot.steps % self.pool.block_tokens] > self.free_blocks:
            self._preempt(slot)
        self.advance(slot, 1)
        slot.decodes = slot.tokens = slot.samples = slot.size
        return len(self.preempted) > preemptions

    def _prefill(self, slot: BatchSlot) -> None:
        """Fill what is left of the budget with prompts, first come first served."""
        holder = self if self.rules.chunks_follow else slot
        self._refusals += 1
        while slot.tokens < self.budget and slot.size + len(slot.chunks) < self.slot_limit:
            room = self.budget - slot.tokens
            if not (request := holder.unfinished or self._admit(room, is_first=not slot.chunks)):
                return
            start, count = request.cached, min(room, request.known - request.cached)
            slot.chunks.append((request, start, count))
            slot.tokens += count
            request.cached += count
            holder.unfinished = request if request.cached < request.known else None
            slot.samples += not holder.unfinished
            self._refusals = 0

    def _admit(self, room: int, is_first: bool) -> Request | None:
        """One that does not fit blocks the queue."""
        if not self.waiting:
            return None
        request = self.waiting[0]
        reserved = self.rules.reserved_tokens(request.known, request.final)
        blocks = self.pool.blocks_for(reserved)
        if blocks > self.free_blocks or self.running >= self.running_limit:
            self._refusals = len(self.slots)
            return None
        if request.known > room and not (is_first or self.rules.cuts_to_fit):
            return None
        if request.admission and any(request in each.evicted for each in self.slots):
            return None
        self.free_blocks -= blocks
        self.running += 1
        self.admissions += 1
        request.admission, request.reserved = self.admissions, reserved
        return self.waiting.popleft()

    def _preempt(self, slot: BatchSlot) -> None:
        """For the slot's sake a request loses its blocks, and will recompute all that it had."""
        if self.rules.victim == "least output":
            own = (request for *_, request in slot.due)
            home, request = slot, min(own, key=lambda r: (slot.cached(r) - r.prompt, -r.prompt))
        else:
            home, request = max(self._holders(slot), key=lambda each: each[1].admission)
        if request is self.unfinished:
            self.unfinished = None
        else:
            self._withdraw(home, request)
            request.known = request.cached + 1
            if home is not slot:
                home.evicted.append(request)
        self._release(request)
        request.cached = 0
        self.waiting.appendleft(request)
        self.preempted.append(request.index)

    def _holders(self, filling: BatchSlot) -> Iterator[tuple[BatchSlot, Request]]:
        """All running requests with their slots, but those whose last token is on its way."""
        if self.unfinished:
            yield filling, self.unfinished
        for slot in self.slots:
            yield from ((slot, each) for *_, each in slot.due if slot.cached(each) < each.final)
            for request, start, count in slot.chunks:
                if start + count == request.known < request.final:
                    yield slot, request

    def _withdraw(self, slot: BatchSlot, request: Request) -> None:
        """From the slot in which it decodes, or which carries the end of its prompt."""
        others = [each for each in slot.due if each[2] is not request]
        if len(others) < len(slot.due):
            heapify(others)
            slot.due = others
            self._leave(slot, request)
        slot.chunks = [each for each in slot.chunks if each[0] is not request]

    def _release(self, request: Request) -> None:
        self.free_blocks += self.pool.blocks_for(max(request.cached, request.reserved))
        self.running -= 1
        self._refusals = 0

    def _go_on(self, slot: BatchSlot, request: Request, now_s: float) -> None:
        """A request that has just got a token ends, or joins the slot's sums."""
        cached, pool, until = request.cached, self.pool, request.final
        if cached == until:
            request.last_token_s = now_s
            self._release(request)
            return
        if cached < request.reserved:
            request.growth, until = 0, request.reserved
        else:
            request.growth, self.grows = pool.full_blocks, True
        if pool.window:
            until = min(until, self._join_window(slot, request))
        request.joined = slot.steps
        slot.size += 1
        slot.keys += cached + 1
        slot.growth[(slot.steps - cached) % pool.block_tokens] += request.growth
        heappush(slot.due, (slot.steps + until - cached, request.index, request))

    def _join_window(self, slot: BatchSlot, request: Request) -> int:
        """Returns the length at which the request's part in the window's sums next changes."""
        cached, pool = request.cached, self.pool
        inside = cached % pool.window if pool.is_chunked else cached
        request.is_widening = inside < pool.window
        request.local_keys = min(inside + 1, pool.window)
        slot.local_keys += request.local_keys
        slot.widening += request.is_widening
        until = cached - inside + pool.window if request.is_widening else request.final
        if request.reserved <= cached < (filled := pool.window_pages * pool.block_tokens):
            request.growth += pool.local_blocks
            return min(until, filled)
        return until

    def _leave(self, slot: BatchSlot, request: Request) -> None:
        steps = slot.steps - request.joined
        request.cached += steps
        slot.size -= 1
        slot.keys -= request.cached + 1
        slot.growth[(slot.steps - request.cached) % self.pool.block_tokens] -= request.growth
        if self.pool.window:
            slot.local_keys -= request.local_keys + steps * request.is_widening
            slot.widening -= request.is_widening

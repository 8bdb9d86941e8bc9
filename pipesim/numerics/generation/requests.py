"""What the host gives a run: the prompts, and the scheduler's batches with their blocks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.transformer import TOKENS
from pipesim.numerics.data import stream
from pipesim.numerics.generation.paging import NULL_BLOCK, PagedBatch, Segment, first_key
from pipesim.ops.attention import Attention
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array
from pipesim.serving.replay import ScheduledBatch
from pipesim.simulation.setup import Setup

_KEY = "batch.data"


def prompts_for(setup: Setup, lengths: Sequence[int]) -> list[Array]:
    """Random ones, or the start of each row of `batch.data` in turn."""
    assert setup.graph and setup.graph.transformer
    vocab, path = setup.graph.transformer.vocab, setup.job.batch.data
    if path is None:
        generator = stream(setup.job.seed, TOKENS)
        return [generator.integers(vocab, size=length) for length in lengths]
    rows = TensorFile(path, _KEY).read("")
    prompts = [rows[n % len(rows), :length].astype(np.int64) for n, length in enumerate(lengths)]
    for index, prompt in enumerate(prompts):
        if len(outside := prompt[(prompt < 0) | (prompt >= vocab)]):
            message = f"row {index} of {path} holds the token {outside[0]}"
            raise ScenarioError(f"{message}, outside 0 to {vocab - 1}.", _KEY)
    return prompts


def windowed_attentions(setup: Setup) -> set[Attention]:
    assert setup.graph
    ops = (node.op for body in setup.graph.bodies for node in body.nodes)
    return {op for op in ops if isinstance(op, Attention) and (op.window or op.chunk)}


class _BlockTables:
    """The block that was freed last is used first, so a request that kept using it would show."""

    def __init__(self, block_tokens: int):
        self._block_tokens = block_tokens
        self._tables: defaultdict[int, list[int]] = defaultdict(list)
        self._free: list[int] = []
        self._unused = count(NULL_BLOCK + 1)

    def covering(self, request: int, first: int, end: int) -> tuple[int, ...]:
        """The request's table, with blocks for its tokens from `first` to `end` and no others."""
        table, behind = self._tables[request], first // self._block_tokens
        self._give_back(table[:behind])
        table[:behind] = [NULL_BLOCK] * behind
        while len(table) * self._block_tokens < end:
            table.append(self._free.pop() if self._free else next(self._unused))
        return tuple(table)

    def release(self, request: int) -> None:
        self._give_back(self._tables.pop(request))

    def _give_back(self, blocks: list[int]) -> None:
        self._free += [each for each in blocks if each != NULL_BLOCK]


def paged(
    setup: Setup, batches: Sequence[ScheduledBatch], block_tokens: int
) -> Iterator[PagedBatch]:
    """The scheduler only counts blocks, and this says which they are."""
    windowed = windowed_attentions(setup)
    whole, local = _BlockTables(block_tokens), _BlockTables(block_tokens)
    for batch in batches:
        for request in (*batch.finished, *batch.preempted):
            whole.release(request)
            local.release(request)
        segments = []
        for request, start, tokens, samples in batch.pieces:
            first, end = min((first_key(op, start) for op in windowed), default=0), start + tokens
            tables = whole.covering(request, 0, end), local.covering(request, first, end)
            segments.append(Segment(request, start, tokens, samples, *tables))
        yield PagedBatch(tuple(segments), block_tokens, batch.returned)

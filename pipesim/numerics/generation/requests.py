"""What the host gives a run: the prompts, and the scheduler's batches with their blocks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.transformer import TOKENS
from pipesim.numerics.data import stream
from pipesim.numerics.generation.paging import PagedBatch, Segment
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array
from pipesim.serving.replay import ScheduledBatch
from pipesim.serving.scheduler import BlockPool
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


def paged(batches: Sequence[ScheduledBatch], pool: BlockPool) -> Iterator[PagedBatch]:
    """The scheduler only counts blocks, and this says which they are.

    The block that was freed last is used first, so a request that kept using it would show.
    """
    tables: defaultdict[int, list[int]] = defaultdict(list)
    free: list[int] = []
    used = 0
    for batch in batches:
        for request in (*batch.finished, *batch.preempted):
            free += tables.pop(request)
        segments = []
        for request, start, tokens, samples, blocks in batch.pieces:
            table = tables[request]
            while len(table) < blocks:
                if not free:
                    assert used < pool.blocks, "the scheduler gave out more blocks than there are"
                    free.append(used)
                    used += 1
                table.append(free.pop())
            segments.append(Segment(request, start, tokens, samples, tuple(table)))
        yield PagedBatch(tuple(segments), pool.block_tokens, batch.returned)

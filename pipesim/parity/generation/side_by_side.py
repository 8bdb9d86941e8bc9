"""Generating through the pipeline, and comparing with the reference in the order things happened.

The reference needs the tokens, so it runs last. Nothing here reads a switch that can be wrong.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipesim.numerics.actions import MissingTensorError
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import initial_weights
from pipesim.numerics.device import Blueprint
from pipesim.numerics.generation.paging import PagedBatch, Segment
from pipesim.numerics.generation.run import GenerationRun
from pipesim.numerics.hooks import Address, Hooks, Place
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.generation.reference import CachelessReference
from pipesim.parity.simulated.holdings import missing_tensor, wrong_weights
from pipesim.parity.simulated.transfers import TransferChecks
from pipesim.progress import Progress
from pipesim.simulation.setup import Setup

NO_TOKEN = -1
"""Fills the row of a request whose output is shorter than the longest."""


class _Result(NamedTuple):
    """A tensor that left a stage."""

    place: Place
    name: str
    values: Array


class _Recorder(Hooks):
    """Keeps each stage's results, until a transfer goes wrong."""

    def __init__(self, table: ErrorTable, batches: int):
        self._table, self._transfers = table, TransferChecks(table, "batch", batches)
        self.results: list[_Result] = []
        self.finding: Finding | None = None

    def computed(
        self, place: Place, weights: Mapping[str, Any], leaving: Mapping[str, Any]
    ) -> None:
        if not self.finding:
            self.results += [_Result(place, name, values) for name, values in leaving.items()]

    def sent(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        self._transfers.sent(place, address, payload)

    def received(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        self._table.step = place.micro_batch
        self.finding = self.finding or self._transfers.received(place, address, payload)


class GenerationSideBySide:
    def __init__(
        self,
        setup: Setup,
        prompts: Sequence[Array],
        batches: Sequence[PagedBatch],
        precision: np.dtype[Any],
    ):
        assert setup.graph
        self._prompts, self._batches, self._head = prompts, batches, setup.graph.outputs[0]
        self.table = ErrorTable(Precision(f"fp{8 * precision.itemsize}"))
        self._weights = initial_weights(setup.graph, setup.job.seed, precision)
        self._context = Context(close_calls=[])
        self._reference = CachelessReference(setup.graph, self._weights, self._context)
        blueprint = Blueprint(setup, Arithmetic(precision))
        self.run = GenerationRun(blueprint, self._weights, prompts, batches)
        self.finding: Finding | None = None
        self.doubt: str | None = None
        """Why a match would prove nothing."""
        self.near_ties = 0
        """Tokens for which the reference prefers another, by no more than the logits' rounding."""

    @property
    def continuations(self) -> list[list[int]]:
        pairs = zip(self._prompts, self.run.texts, strict=True)
        return [text[len(prompt) :] for prompt, text in pairs]

    @property
    def tokens(self) -> Array:
        """The continuations, as a row for each request."""
        rows = self.continuations
        width = max(map(len, rows))
        return np.array([row + [NO_TOKEN] * (width - len(row)) for row in rows], np.int64)

    def go(self, progress: Progress) -> None:
        """After a divergence the pipeline goes on alone, for its tokens."""
        run, table = self.run, self.table
        loaded = wrong_weights(run.blueprint, run.devices, self._weights, table, "After loading")
        self.finding = next(iter([*loaded]), None)
        recorder = _Recorder(table, len(self._batches))
        try:
            run.go(Hooks() if self.finding else recorder, self._context, progress)
        except MissingTensorError as missing:
            self.finding = self.finding or recorder.finding or missing_tensor(missing, table)
        if not self.finding:
            self.finding = self._compare(recorder, progress)

    def _compare(self, recorder: _Recorder, progress: Progress) -> Finding | None:
        texts, counts = [text[:-1] for text in self.run.texts], [*map(len, self.continuations)]
        cuts = {each.name for each in recorder.results} - {self._head}
        self._wanted: list[dict[str, Array]] = []
        for index, tensors in enumerate(self._reference.tensors(texts, counts, cuts)):
            progress("running the reference", index, len(texts))
            self._wanted.append(tensors)
        if not all(np.isfinite(own[self._head]).all() for own in self._wanted):
            self.doubt = "The reference's logits are not finite. Check the weights."
            return recorder.finding
        self._gaps = [np.zeros(count) for count in counts]
        """For each token, the largest difference between its logits and the reference's."""
        finding = next(filter(None, map(self._on_result, recorder.results)), None)
        finding = finding or recorder.finding or self._on_tokens()
        self.doubt = None if finding else self._why_vacuous(texts)
        return finding

    def _on_result(self, result: _Result) -> Finding | None:
        """Each token is judged alone, or a long chunk would hide the one that decodes beside it."""
        place, name, found = result
        batch, is_logits = self._batches[place.micro_batch], name == self._head
        if is_logits:
            owners, positions = batch.sampling, batch.positions[batch.sampled_rows]
            rows = [self._wanted[x.request][name][self._output_index(x), None] for x in owners]
        else:
            owners = [x for x in batch.segments for _ in range(x.tokens)]
            positions = batch.positions
            rows = [self._wanted[x.request][name][x.start : x.end] for x in batch.segments]
        whole = np.concatenate(rows)
        gaps = found[0] - self.run.blueprint.layout(name).local(whole[None], place.rank)[0]
        for owner, gap in zip(owners, abs(gaps).max(axis=-1), strict=True) if is_logits else ():
            own, index = self._gaps[owner.request], self._output_index(owner)
            own[index] = max(own[index], gap)
        errors = np.sqrt(np.vecdot(gaps, gaps) / np.vecdot(whole, whole).clip(min=1e-30))
        wrong = np.flatnonzero(~(errors <= self.table.tolerance))
        row = wrong[0] if len(wrong) else errors.argmax()
        self.table.step, phase = place.micro_batch, "outputs" if is_logits else "activations"
        if not (divergence := self.table.record(phase, name, place.pp_rank, float(errors[row]))):
            return None
        owner = owners[row]
        history = f"{owner.start} earlier tokens" if owner.start else "nothing"
        evidence = (
            f"In batch {place.micro_batch}, stage {place.stage} gives a wrong {name} for position "
            f"{positions[row]} of request {owner.request}, which has {history} in the KV cache. "
            "All before it was right."
        )
        return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence))

    def _output_index(self, segment: Segment) -> int:
        return segment.end - len(self._prompts[segment.request])

    def _on_tokens(self) -> Finding | None:
        """If two logits are each off by the gap, their order can turn within twice that."""
        for step, batch in enumerate(self._batches):
            for segment in batch.sampling:
                request, index = segment.request, self._output_index(segment)
                logits = self._wanted[request][self._head][index]
                token = self.run.texts[request][segment.end]
                if (shortfall := logits.max() - logits[token]) > 2 * self._gaps[request][index]:
                    evidence = (
                        f"The logits are right, but token {index} of request {request} is {token}, "
                        f"whose logit is {shortfall:.2g} below that of {logits.argmax()}."
                    )
                    self.table.step, device = step, len(self.run.devices) - 1
                    divergence = self.table.reject("tokens", "tokens", device, 1.0)
                    return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence))
                self.near_ties += bool(shortfall)
        self.table.note("tokens", "tokens", 0.0)
        return None

    def _why_vacuous(self, texts: Sequence[list[int]]) -> str | None:
        """The cache holds the earlier tokens, so the logits must move when those change."""
        text, usual = texts[0], self._wanted[0][self._head][-1]
        earlier = max(1, len(text) - 1)  # a text of one token has only that to change
        other = [(token + 1) % len(usual) for token in text[:earlier]] + text[earlier:]
        (probed,) = self._reference.tensors([other], [1])
        if relative_error(probed[self._head][0], usual) > self.table.tolerance:
            return None
        return (
            "The reference's logits do not respond to earlier tokens, so a wrong KV cache would "
            "not show in them. Check the weights."
        )

"""The end of a step against the reference's: gradients, norm, weights and optimizer state."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from pipesim.numerics.gradients import norm, row_blocks, scaled, summed
from pipesim.numerics.optimizers import clip_factor, make_optimizer, updates_only_touched_rows
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.numerics.rank import PipelineRank
from pipesim.ops.tensors import Array, Gradient, RowSparse, stored_values
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import Evidence, GradientCopy, examine
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import (
    distance,
    fit,
    floor_of,
    noise_level,
    ratio,
    relative_error,
)
from pipesim.parity.diagnosis.rules import diagnose, diagnose_reduction
from pipesim.parity.result import Divergence
from pipesim.parity.simulated.observer import Observer


class UpdateChecks:
    def __init__(self, run: PipelinedRun, weights: dict[str, Array], table: ErrorTable):
        """`weights` are the reference's, and are brought up to date after each step."""
        assert run.setup.job.training
        self._training = run.setup.job.training
        self._weights, self._table = weights, table
        self._optimizer = make_optimizer(self._training, run.setup.job.runtime)
        self._errors: dict[str, tuple[Gradient, float]] = {}
        """Of the raw gradients that no reduction will touch, so as not to compare them twice."""
        self.follow(run)

    def follow(self, run: PipelinedRun) -> None:
        """The reference goes on as it was, beside this run."""
        self._ranks, self._job = run.ranks, run.setup.job
        self._holders: dict[str, list[PipelineRank]] = {}
        for rank in run.ranks:
            for name in rank.names:
                self._holders.setdefault(name, []).append(rank)

    def before_step(self, wanted: dict[str, Gradient]) -> None:
        """The pipeline may write to a table in place, so the rows that will change are put by."""
        self._wanted = wanted
        self._sizes = {name: norm(gradient) for name, gradient in wanted.items()}
        level = noise_level((self._sizes[n], stored_values(g).size) for n, g in wanted.items())
        self._floors = {name: floor_of(gradient, level) for name, gradient in wanted.items()}
        self._old_rows = {
            name: replace(gradient, values=self._weights[name][gradient.rows])
            for name, gradient in wanted.items()
            if isinstance(gradient, RowSparse) and updates_only_touched_rows(self._training)
        }

    def after_step(self, observer: Observer) -> Finding | None:
        evidence = partial(self._evidence, observer.shared, observer.contributions)
        if divergence := self._on_gradients("raw gradients", self._raw):
            of_rounds = observer.rounds.diagnosis(self._wanted, self._table.tolerance)
            return Finding(divergence, of_rounds or diagnose(evidence(self._raw)))
        if divergence := self._on_gradients("reduced gradients", self._reduced):
            return Finding(divergence, diagnose_reduction(evidence(self._reduced)))
        self._errors.clear()
        return self._on_norm() or self._on_update()

    def _raw(self, name: str) -> list[GradientCopy]:
        """Before any reduction, the gradients of all that hold a weight add up to the whole."""
        holders = self._holders[name]
        parts = [part for rank in holders for part in rank.raw(name)]
        return [
            GradientCopy(name, holders[0].number, summed(parts) if parts else self._nothing(name))
        ]

    def _reduced(self, name: str) -> list[GradientCopy]:
        return [
            GradientCopy(name, rank.number, gradient)
            for rank in self._holders[name]
            for gradient in rank.reduced(name) or [self._nothing(name)]
        ]

    def _nothing(self, name: str) -> Gradient:
        return scaled(self._wanted[name], 0)

    def _on_gradients(
        self, phase: str, held: Callable[[str], list[GradientCopy]]
    ) -> Divergence | None:
        first = None
        for name, wanted in self._wanted.items():
            for _, device, found, _ in held(name):
                earlier, error = self._errors.get(name, (None, 0.0))
                if earlier is not found:
                    error = ratio(distance(found, wanted), self._sizes[name] + self._floors[name])
                if len(self._holders[name]) == len(self._ranks[0].devices) == 1:
                    self._errors[name] = found, error
                if self._table.record(phase, name, device, error) and not first:
                    shown = fit(found, wanted, self._floors[name]).plain_error
                    first = self._table.reject(phase, name, device, shown)
        return first

    def _evidence(
        self,
        shared: Collection[str],
        parts: Mapping[str, Gradient],
        held: Callable[[str], list[GradientCopy]],
    ) -> Evidence:
        """`parts` sums what each use gave to the weights that are `shared` on a device."""
        precision, weights = self._table.precision, []
        for name, wanted in self._wanted.items():
            floor = self._floors[name]
            each = examine(name, held(name), wanted, floor, precision, name in shared)
            contributions = fit(parts[name], wanted, floor) if name in parts else None
            weights.append(replace(each, contributions=contributions))
        count, expert_ranks = self._job.step_micro_batches, self._job.parallel.expert
        return Evidence(weights, precision, count, expert_ranks=expert_ranks)

    def _on_norm(self) -> Finding | None:
        if not self._training.clip_grad_norm:
            return None
        wanted = math.hypot(*self._sizes.values())
        for rank in self._ranks:
            if rank.norm is None:
                continue
            error = ratio(abs(rank.norm - wanted), wanted)
            if divergence := self._table.record("norm", "gradient norm", rank.number, error):
                return Finding(divergence, self._why_norm(rank, wanted))
        return None

    def _why_norm(self, rank: PipelineRank, wanted: float) -> Diagnosis:
        def is_norm_of(names: list[str], each: PipelineRank) -> bool:
            norm_of_those = math.hypot(*(self._sizes.get(name, 0.0) for name in names))
            return math.isclose(each.norm or 0.0, norm_of_those, rel_tol=self._table.tolerance)

        found = f"Device {rank.number} has a norm of {rank.norm:.6g} for {wanted:.6g}"
        held = {each: list(each.names) for each in self._ranks}
        if all(is_norm_of(names, each) for each, names in held.items()):
            evidence = f"{found}, which is the norm of its own gradients."
            return Diagnosis(Cause.CLIP_NORM_PER_STAGE, evidence)
        first = self._ranks[0]
        if all(is_norm_of(held[first], each) for each in self._ranks):
            evidence = (
                f"{found}. Every device has that norm, which is that of device {first.number}'s "
                "gradients alone."
            )
            return Diagnosis(Cause.CLIP_NORM_PER_STAGE, evidence)
        if is_norm_of([name for names in held.values() for name in names], rank):
            evidence = f"{found}. Its square is too large by that of each extra copy's gradient."
            return Diagnosis(Cause.TIE_TWICE_IN_NORM, evidence)
        return Diagnosis(Cause.UNKNOWN, f"{found}.")

    def _on_update(self) -> Finding | None:
        factor = clip_factor(math.hypot(*self._sizes.values()), self._training.clip_grad_norm)
        findings: list[Finding] = []
        for name, holders in self._holders.items():
            findings += self._on_weight(name, factor)
            # Going on from the weight that matched keeps rounding from building up over steps.
            self._weights[name] = holders[0].weights(name)[0]
        return next(iter(findings or [*self.on_state()]), None)

    def _updated(self, name: str, factor: float, old_rows: RowSparse | None) -> tuple[Array, Array]:
        """The reference's weight before and after, or only the rows of it that change."""
        before = old_rows.values if old_rows else self._weights[name]
        if (gradient := self._wanted.get(name)) is None:
            return before, before
        if self._training.optimizer == "adamw":  # it turns the sign of rounding into a whole step
            gradient = self._reduced(name)[0].tensor
        del self._wanted[name]
        gradient = scaled(stored_values(gradient) if old_rows else gradient, factor)
        return before, self._optimizer.updated(name, before, gradient)

    def _on_weight(self, name: str, factor: float) -> Iterator[Finding]:
        """The error is relative to the change, since the weight itself would drown it."""
        old_rows = self._old_rows.pop(name, None)
        before, wanted = self._updated(name, factor, old_rows)
        rounding = 4 * float(np.finfo(wanted.dtype).eps) if wanted.dtype.kind == "f" else 0.0
        scale = distance(wanted, before) + rounding * norm(wanted) / self._table.tolerance
        scale += self._training.lr * factor * self._floors.get(name, 0.0)

        def error_of(value: Array, expected: Array = wanted) -> float:
            if not old_rows:
                return ratio(distance(value, expected), scale)
            gaps = (distance(value[old_rows.rows[at]], expected[at]) for at in row_blocks(expected))
            return ratio(math.hypot(*gaps), scale)

        right_on = None
        for rank in self._holders[name]:
            values = rank.weights(name)
            error = max(map(error_of, values))
            if not (found := self._table.record("updated weights", name, rank.number, error)):
                right_on = rank.number
                continue
            cause, evidence = Cause.UNKNOWN, f"The gradient of {name} is right, but not its update."
            if not error_of(values[0], before) and error_of(rank.final_weight(name)) < error:
                cause = Cause.WEIGHTS_NOT_REFRESHED
                evidence = f"The optimizer has a new {name}, but the model's has not changed."
            elif right_on is not None:
                cause = Cause.TIE_OPTIMIZER_DIFFERS
                evidence = (
                    f"From one value and one gradient, {name} is updated rightly on device "
                    f"{right_on}, but not on device {rank.number}."
                )
            yield Finding(found, Diagnosis(cause, evidence))

    def on_state(self) -> Iterator[Finding]:
        for name, wanted in self._optimizer.state.items():
            for rank in self._holders[name]:
                states = [own[name].state.get(name) for own in rank.optimizers]
                for moment in ("mean", "square"):
                    parts = [getattr(state, moment) for state in states if state]
                    copies = rank.blueprint.optimizer_layout(name).full(parts)
                    errors = [relative_error(each, getattr(wanted, moment)) for each in copies]
                    error = max(errors, default=float(norm(wanted.mean) > 0))
                    if found := self._table.record("optimizer state", name, rank.number, error):
                        evidence = f"The weights are right, but Adam's {moment} for {name} is not."
                        if not parts:
                            evidence = f"Device {rank.number} has no optimizer state for {name}."
                        yield Finding(found, Diagnosis(Cause.OPTIMIZER_STATE_DIFFERS, evidence))

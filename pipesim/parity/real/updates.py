"""Given right gradients: the updates, the optimizer's state, and the weights of the next step."""

import re
from collections.abc import Iterator

import numpy as np

from pipesim.numerics.gradients import norm
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import fit, ratio, relative_error
from pipesim.parity.diagnosis.precision import EPSILONS, Precision
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.placements import Placement

_ELEMENTWISE = re.compile("adam|sgd|rmsprop|adagrad|adadelta|lion", re.IGNORECASE)
_COUPLED_TOLERANCE = 0.1
"""Muon and its kind mix a matrix's values, and do so in bf16."""
_AGREEMENT, _MOST_DISAGREEMENT = 3, 0.05
"""A gradient's value is settled within so many times its tensor's error, but no further."""
_AMPLIFICATION = 4
"""How much further apart than their settled gradients two updates may be."""
_LEAST_VALUES = 4
_STALE_SHARE = 0.2
_SCALE_SHARE, _VALUES_FOR_A_SCALE = 0.25, 64


class Updates:
    """Judges only the settled values: those whose gradients have agreed closely in every step.

    Adam turns the sign of a rounding error into a whole step, so the others prove nothing.
    """

    def __init__(self, matching: Matching, table: ErrorTable):
        self._matching, self._table = matching, table
        self._settled: dict[Placement, Array] = {}
        self._limits: dict[Placement, float] = {}

    def drift(self, step: int) -> float:
        """How far rounding has moved the two runs' weights apart, beyond any cast."""
        gaps, sizes = [], []
        for each in (p for p in self._matching.used if p.both_have("weight", step) and step):
            (found, wanted), (first, first_wanted) = each.pair("weight", step), each.pair("weight")
            if len(each.target.shape) > 1:
                gaps.append(norm((found - first) - (wanted - first_wanted)))
                sizes.append(norm(wanted))
        return ratio(float(np.linalg.norm(gaps)), float(np.linalg.norm(sizes)))

    def on_weights(self, step: int) -> Finding | None:
        """Did the model get the last update, on every rank?"""
        for each in self._matching.used:
            if not (each.both_have("weight", step) and each.target.has("update", step - 1)):
                continue
            (now, wanted), (before, earlier) = (each.pair("weight", s) for s in (step, step - 1))
            epsilon = max(EPSILONS[w.facts().format] for w in (each.weight, each.target))
            should_move = abs(wanted - earlier) > _AMPLIFICATION * epsilon * abs(wanted)
            stale = np.count_nonzero(should_move & (now == before))
            name, device, error = each.weight.name, each.weight.device, relative_error(now, wanted)
            if len(each.target.shape) > 1:  # a bias that began at zero is all update
                self._table.note("weights", name, error)
                self._table.locate("weights", *each.place, error)
            if stale >= max(_LEAST_VALUES, _STALE_SHARE * np.count_nonzero(should_move)):
                evidence = (
                    f"Of the values of {each.weight} that the reference's last update changed, "
                    f"{stale / np.count_nonzero(should_move):.0%} are as they were."
                )
                if not each.weight.facts(step - 1).is_optimized:
                    evidence += " No optimizer on that device holds it."
                diagnosis = Diagnosis(self._why_stale(each, step - 1), evidence)
                return Finding(self._table.reject("weights", name, device, error), diagnosis)
            if finding := self._changed_since(each, step, now - before, wanted - earlier, epsilon):
                return finding
        return None

    def _why_stale(self, placement: Placement, step: int) -> Cause:
        pp_rank, target = self._matching.pp_rank, placement.target
        stage = pp_rank[placement.weight.device]
        holders = [
            p.weight for p in self._matching.placements[target] if p.weight.has("update", step)
        ]
        if any(pp_rank[each.device] == stage for each in holders):
            is_owed = placement.weight in holders or self._is_optimizer_sharded(stage, step)
            return Cause.WEIGHTS_NOT_REFRESHED if is_owed else Cause.UNKNOWN
        return Cause.TIE_OPTIMIZER_DIFFERS if holders else Cause.UNKNOWN

    def _is_optimizer_sharded(self, stage: int, step: int) -> bool:
        """As under ZeRO, where no rank makes all of its stage's updates itself."""
        own = [p for p in self._matching.used if self._matching.pp_rank[p.weight.device] == stage]
        lacking = {
            each.weight.device
            for each in own
            if each.target.has("update", step) and not each.weight.updates_all(step)
        }
        return lacking == {each.weight.device for each in own}

    def _changed_since(
        self, each: Placement, step: int, change: Array, wanted: Array, epsilon: float
    ) -> Finding | None:
        """Code outside the optimizer may change weights too."""
        settled = self._settled.get(each)
        if settled is None or len(settled) != len(change) or settled.sum() < _LEAST_VALUES:
            return None
        rounding = 2 * epsilon * norm(each.pair("weight", step)[1][settled])
        gap, size = norm((change - wanted)[settled]), norm(wanted[settled])
        if gap <= self._limits[each] * size + rounding:
            return None
        evidence = (
            f"The optimizer's update of {each.weight} was right, but since then the weight has "
            f"been changed: it has moved by {ratio(gap, size):.2g} (relative) more than in the "
            "reference."
        )
        divergence = self._table.reject(
            "weights", each.weight.name, each.weight.device, ratio(gap, size)
        )
        return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence))

    def on_update(self, step: int, precision: Precision) -> Finding | None:
        judged = [p for p in self._matching.all if p.both_have("update", step)]
        judged = [each for each in judged if self._settle(each, step, precision)]
        wrong = [(p, kind, e) for p in judged for kind, e in self._errors(p, step)]
        if not wrong:
            return None
        of_updates = [each for each in wrong if each[1] == "update"]
        first, kind, error = (of_updates or wrong)[0]
        phase = "updated weights" if of_updates else "optimizer state"
        divergence = self._table.reject(phase, first.weight.name, first.weight.device, error)
        which = names.listed([each.target.name for each, _, _ in of_updates or wrong])
        values, expected = (each[self._settled[first]] for each in first.pair(kind, step))
        found = fit(values, expected, 0)
        evidence = (
            f"The gradients are right, but not the {phase} of {which}. "
            f"The {kind.removeprefix('state.')} of {first.weight} is {found.scale:.4g} times the "
            f"reference's, with a residual of {found.relative_residual:.2g}."
        )
        states = [
            f"{k.removeprefix('state.')} is off by {e:.2g}"
            for p, k, e in wrong
            if p is first and k != kind
        ]
        own, wanted = first.weight.facts(step), first.target.facts(step)
        if None not in (own.step_count, wanted.step_count) and own.step_count != wanted.step_count:
            states.append(f"step count is {own.step_count:g} for {wanted.step_count:g}")
        settings = [
            f"{key} is {value} for {wanted.settings[key]}"
            for key, value in own.settings.items()
            if wanted.settings.get(key, value) != value
        ]
        if own.optimizer != wanted.optimizer and not (states or settings):
            settings.append(f"optimizer is {own.optimizer} for {wanted.optimizer}")
        evidence += "".join(f" Its {each}." for each in (*settings, *states))
        failed = {each for each, _, _ in wrong}
        right = [p for p in judged if p.target is first.target and p not in failed]
        if (states or not of_updates) and not settings:
            cause = Cause.OPTIMIZER_STATE_DIFFERS
        elif any(self._matching.use_of(each) != self._matching.use_of(first) for each in right):
            cause, evidence = Cause.TIE_OPTIMIZER_DIFFERS, f"{evidence} {right[0].weight} is right."
        else:
            cause = Cause.UNKNOWN
        return Finding(divergence, Diagnosis(cause, evidence))

    def _settle(self, each: Placement, step: int, precision: Precision) -> bool:
        """Drops the values whose gradients disagree. False if too few are left to judge."""
        found, wanted = each.pair("grad", step)
        least = precision.expected_error if precision.is_narrow else precision.tolerance / 4
        limit = min(max(least, _AGREEMENT * relative_error(found, wanted)), _MOST_DISAGREEMENT)
        settled = abs(found - wanted) <= limit * abs(wanted)
        if len(earlier := self._settled.get(each, settled)) == len(settled):
            settled &= earlier
        facts = (weight.facts(step) for weight in (each.weight, each.target))
        is_elementwise = all(_ELEMENTWISE.search(own.optimizer or "") for own in facts)
        limit = max(_AMPLIFICATION * limit, 0 if is_elementwise else _COUPLED_TOLERANCE)
        self._settled[each], self._limits[each] = settled, max(limit, self._limits.get(each, 0))
        return bool(np.count_nonzero(settled & (wanted != 0)) >= _LEAST_VALUES)

    def _errors(self, each: Placement, step: int) -> Iterator[tuple[str, float]]:
        """The errors of its update and of its state that rounding cannot explain."""
        settled, weights = self._settled[each], (each.weight, each.target)
        epsilon = max(EPSILONS[w.facts(step).update_format or "fp32"] for w in weights)
        kinds = [kind for kind in each.weight.rank.steps[step].keys if kind.startswith("state.")]
        for kind in ("update", *(kind for kind in kinds if each.both_have(kind, step))):
            found, wanted = (values[settled] for values in each.pair(kind, step))
            # An update is rounded as the weight is, and that is far larger.
            rounded = (
                each.pair("weight", step, "update")[1][settled] if kind == "update" else wanted
            )
            floor = 2 * epsilon * norm(rounded) / self._limits[each]
            error = relative_error(found, wanted, floor)
            phase = "updated weights" if kind == "update" else "optimizer state"
            self._table.note(phase, each.weight.name, error)
            self._table.locate(phase, *each.place, error)
            # As for gradients, a factor shows well below the limit on the error.
            own, limit = fit(found, wanted, floor), self._limits[each]
            allowed = own.residual + limit * (_SCALE_SHARE * own.size + floor)
            has_scale = kind == "update" and len(found) >= _VALUES_FOR_A_SCALE
            is_scaled = has_scale and abs(own.scale - 1) * own.size > allowed
            if is_scaled or not error <= limit:
                yield kind, relative_error(found, wanted)

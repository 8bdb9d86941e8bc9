"""Comparing a real run with its reference, in the order that things happen."""

import math
from dataclasses import replace

from pipesim.errors import ScenarioError, suggest
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.agreement import worst_symptom
from pipesim.parity.diagnosis.amplification import magnified_rounding
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import Evidence
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.rules import diagnose
from pipesim.parity.diagnosis.scale_rules import twice_in_norm
from pipesim.parity.real import clipping, clues, initial_weights, overflow, remarks
from pipesim.parity.real.arithmetic import precision_of
from pipesim.parity.real.by_value import is_distinctive
from pipesim.parity.real.gradients import evidence_of
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.micro_batches import passes_per_rank
from pipesim.parity.real.outputs import Outputs
from pipesim.parity.real.runs import HeldWeight
from pipesim.parity.real.totals import wrong_totals
from pipesim.parity.real.updates import Updates
from pipesim.parity.result import Parity
from pipesim.progress import Progress

_DRIFT_GAIN = 30
"""Weights that differ by some share give gradients that differ by up to so many times that."""
_KINK_TOLERANCES = 10
"""In fp32, rounding can put one value on the other side of a ReLU, with about this effect."""
_LIKE_ROUNDING = (*clues.VAGUE, Cause.GRADIENT_SCALED, Cause.CLIP_NORM_PER_STAGE)


class Comparison:
    def __init__(
        self,
        matching: Matching,
        precision: str | None,
        micro_batches: int | None,
        progress: Progress,
    ):
        self._matching, self._progress = matching, progress
        self._run, self._reference = run, reference = matching.run, matching.reference.files
        self._micro_batches = micro_batches or passes_per_rank(run)
        is_sharded = any(each.weight.shape != each.target.shape for each in matching.all)
        self._precision = precision_of((run, reference), precision, self._micro_batches, is_sharded)
        self._table = ErrorTable(self._precision)
        self._trains = run.has("grad") and reference.has("grad")
        self._doubts: list[str] = []
        """Why it is no pass, if nothing is found wrong."""
        self._compared = "the weights"

    def result(self, were_stated: bool, framework: str) -> Parity:
        self._check_kinds()
        result = remarks.result_for(self._matching, were_stated)
        finding = self._first_finding()
        result.checks = self._table.checks
        result.errors, result.tolerance = self._table.errors, self._precision.tolerance
        result.unexercised = remarks.unexercised(self._matching, self._micro_batches)
        self._doubts += remarks.on_missing_ranks(self._matching)
        self._doubts += remarks.on_what_was_not_compared(self._run, self._reference)
        if finding:
            finding.write_to(result, framework)
        elif self._doubts:
            result.message = self._doubts[0]
        else:
            result.verdict, result.message = "pass", "The ranks have what one device computes."
        result.notes += remarks.on_method(self._matching, self._precision, self._compared, result)
        result.warnings += remarks.warnings(self._matching)
        return result

    def _check_kinds(self) -> None:
        run, reference = self._run, self._reference
        if not (self._trains or (run.has("weight") and reference.has("weight"))):
            raise ScenarioError(
                "one side has only weights, and the other only gradients. Save weight/<name> and "
                "grad/<name> in all files."
            )
        if run.is_recording and reference.is_recording and run.has("grad") != reference.has("grad"):
            trains, other = ("run", "reference") if run.has("grad") else ("reference", "run")
            raise ScenarioError(
                f"the {trains}, but not the {other}, took an optimizer step with gradients. Both "
                "must train, or neither."
            )
        if run.is_recording or not self._trains:
            return
        for rank in run.ranks:
            own = [p for p in self._matching.all if p.weight.rank is rank and p.target.has("grad")]
            if own and not rank.steps[0].keys["grad"]:
                raise ScenarioError(
                    f"{rank.steps[0].path} has no grad/{own[0].weight.name}, nor any other. Save "
                    "after the backward pass and before the update."
                )

    def _first_finding(self) -> Finding | None:
        matching = self._matching
        for target in matching.reference.weights:
            for summary in filter(None, map(target.summary, ("weight", "grad"))):
                if not math.isfinite(summary.norm):
                    self._doubts.append(f"The reference's {summary.key} is not finite.")
                    return None
        if self._run.has("weight") and self._reference.has("weight"):
            for each in matching.all:
                error = each.weight_error()
                self._table.note("weights", each.weight.name, error)
                self._table.locate("weights", *each.place, error)
        lacking = initial_weights.unheld(matching)
        needed = [each for each in lacking if self._is_needed(each)]
        if finding := self._on_initial_weights(needed):
            return finding
        if self._doubts:
            return None
        if self._trains:
            finding = self._on_steps()
        elif self._reference.ranks[0].calls and any(rank.calls for rank in self._run.ranks):
            outputs = Outputs(matching, self._table)
            finding = outputs.compare()
            self._doubts += filter(None, [outputs.doubt])
            self._compared = f"{outputs.rows:,} rows of the outputs"
        else:
            finding = self._misplaced(lacking)
            self._doubts.append(
                "The weights match, but most faults show only in gradients. Save those too."
            )
        is_vague = finding and finding.diagnosis.cause in clues.VAGUE and not self._table.step
        return (self._misplaced(lacking) if is_vague else None) or finding

    def _is_needed(self, target: HeldWeight) -> bool:
        """A weight that the reference does not use need not be on any rank."""
        if self._trains:
            return bool(target.gradient_norm(0)) or target.facts().use is not None
        return target.facts().use is not None or not self._reference.is_recording

    def _misplaced(self, lacking: list[HeldWeight]) -> Finding | None:
        if not (first := next(initial_weights.misplaced(self._matching, lacking), None)):
            return None
        weight = first.placement.weight
        error = initial_weights.distance_from(first.rightful, first.placement)
        divergence = self._table.reject("weights", weight.name, weight.device, error)
        return Finding(divergence, Diagnosis(Cause.WEIGHTS_MISPLACED, first.evidence))

    def _on_initial_weights(self, lacking: list[HeldWeight]) -> Finding | None:
        matching, path = self._matching, self._reference.first_files[0].path
        differing = [each.weight for each in initial_weights.differing(matching)]
        strays = [each for each in matching.strays if each.gradient_norm(0) or not self._trains]
        if not lacking and (finding := initial_weights.unequal_copies(matching, self._table)):
            return finding
        if differing or (lacking and strays):
            # The norms of a misplaced block are not found by value, and so seem to differ.
            are_plain = not any(map(is_distinctive, [*differing, *strays]))
            if are_plain and (finding := self._misplaced(lacking)):
                return finding
            self._doubts.append(remarks.on_other_weights([*differing, *strays], self._run))
            return None
        if lacking:
            if finding := self._misplaced(lacking):
                return finding
            which = names.listed([each.name for each in lacking])
            if not self._run.is_recording or self._run.missing_rank is not None:
                raise ScenarioError(
                    f"no rank has all of {path}'s {which}. Is a rank's file missing?"
                )
            evidence = f"No rank runs the reference's {which}, or not the whole of it."
            divergence = self._table.reject("weights", lacking[0].name, None, 1.0)
            return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence))
        if strays and self._trains and not self._run.is_recording:
            hint = suggest(strays[0].name, [each.name for each in matching.reference.weights], 5)
            raise ScenarioError(
                f"{strays[0].name} in {strays[0].rank.steps[0].path} is not in {path}, by name or "
                f"by value. {hint} If it is a tied weight's other name, use --tie."
            )
        return None

    def _on_steps(self) -> Finding | None:
        matching, table = self._matching, self._table
        steps, updates = min(self._run.steps, self._reference.steps), Updates(matching, table)
        if strays := [str(each) for each in matching.strays if each.gradient_norm(0)]:
            self._doubts.append(
                f"The run trains {names.listed(strays)}, which the reference lacks."
            )
        if not any(each.gradient_norm(0) for each in matching.reference.weights):
            self._doubts.append(
                "Every gradient of the reference is zero. Save them after backward."
            )
        self._doubts += remarks.on_coarse_logits(self._precision, self._reference)
        for step in range(steps):
            table.step, self._compared = step, f"{step + 1} step{'s' * bool(step)}"
            if finding := overflow.split_decision(self._run, step, table):
                return finding
            if step and (finding := updates.on_weights(step)):
                return finding
            slack = self._precision.slack + _DRIFT_GAIN * updates.drift(step)
            precision = replace(self._precision, slack=slack)
            evidence = evidence_of(matching, step, precision, self._micro_batches, self._progress)
            doubts = len(self._doubts)
            finding = self._on_gradients(evidence, step)
            if finding and (doubt := overflow.on_skipped_steps(self._run, self._reference, step)):
                self._doubts.insert(0, doubt)
                return None
            if finding or len(self._doubts) > doubts:
                return finding
            finding = clipping.hidden_factor(evidence, self._run, self._reference, table)
            if finding := finding or updates.on_update(step, precision):
                return finding
        return None

    def _on_gradients(self, evidence: Evidence, step: int) -> Finding | None:
        table, precision = self._table, evidence.precision
        for copy in evidence.copies:
            table.note("gradients", copy.name, copy.fit.error())
            table.locate("gradients", copy.name, copy.name, copy.device, copy.fit.plain_error)
        symptom = worst_symptom(evidence)
        differing = [each.copies[-1] for each in evidence.weights if each.copies_differ]
        if not ((symptom and symptom.is_failure) or differing or twice_in_norm(evidence)):
            finding = wrong_totals(self._matching, precision, table)
            if symptom and not finding:
                self._doubts.append(remarks.on_doubtful(symptom.text, precision))
            return finding
        diagnosis = diagnose(evidence)
        if diagnosis.cause in _LIKE_ROUNDING and (seen := magnified_rounding(evidence)):
            self._doubts.append(remarks.on_doubtful(seen, precision))
            return None
        is_unexplained = diagnosis.cause is Cause.UNKNOWN and not differing
        if symptom and is_unexplained and _may_be_a_kink(evidence):
            self._doubts.append(remarks.on_doubtful(symptom.text, precision))
            return None
        worst = max(evidence.copies, key=lambda copy: copy.fit.error())
        first = symptom.copy if symptom else differing[0] if differing else worst
        divergence = table.reject("gradients", first.name, first.device, first.fit.plain_error)
        return Finding(divergence, clues.refined(diagnosis, evidence, self._matching, step))


def _may_be_a_kink(evidence: Evidence) -> bool:
    """A flipped ReLU leaves slight errors in fp32, and spares the layers after it."""
    tolerance = evidence.precision.tolerance
    is_slight = max(copy.fit.error() for copy in evidence.copies) <= _KINK_TOLERANCES * tolerance
    matrices = [copy for copy in evidence.copies if copy.is_matrix and copy.fit.is_above_noise]
    is_widespread = all(copy.fit.error() > tolerance / 2 for copy in matrices)
    return is_slight and not (is_widespread or evidence.precision.is_narrow)

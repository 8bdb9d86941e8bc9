"""Comparing the ranks' files with a reference, or with each other, one weight at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pipesim import limits
from pipesim.errors import ScenarioError, suggest
from pipesim.formats import NARROW_FORMATS
from pipesim.parity.diagnosis.agreement import worst_symptom
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import (
    CopyFit,
    Evidence,
    GradientCopy,
    WeightEvidence,
    examine,
)
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import noise_level, relative_error
from pipesim.parity.diagnosis.precision import TOLERANCES, Precision
from pipesim.parity.diagnosis.rules import diagnose
from pipesim.parity.diagnosis.scale_rules import twice_in_norm
from pipesim.parity.real import tie_finding
from pipesim.parity.real.dumps import Dump, Holding, Kind
from pipesim.parity.result import Divergence, Parity
from pipesim.progress import Progress

_KINDS: tuple[Kind, ...] = ("weight", "grad")
_PHASES = {"weight": "weights", "grad": "gradients"}
_NEED_COPIES = (Cause.TIE_NOT_REDUCED, Cause.TIE_AVERAGED)
_NEED_CLIPPING = (Cause.TIE_TWICE_IN_NORM, Cause.CLIP_NORM_PER_STAGE)
_NEED_SEVERAL = (Cause.MEAN_OF_MEANS, Cause.LOSS_NOT_SCALED, Cause.LOSS_SCALED_PER_STAGE)


class _Weight(NamedTuple):
    wanted: Holding
    holdings: list[Holding]


def _tolerance(precision: str, micro_batches: int | None) -> float:
    """A 16-bit sum over micro-batches is rounded once for each, so its error grows with them."""
    if precision not in NARROW_FORMATS:
        return TOLERANCES[precision]
    return TOLERANCES[precision] * min(3.0, max(1.0, math.sqrt((micro_batches or 1) / 16)))


def _holdings(dumps: Iterable[Dump]) -> list[Holding]:
    return [Holding(dump, name) for dump in dumps for name in dump.names]


def _names(holdings: Iterable[Holding]) -> list[str]:
    return list(dict.fromkeys(holding.name for holding in holdings))


def _check_shapes(holdings: Sequence[Holding]) -> None:
    found = [(each, summary) for each in holdings for k in _KINDS if (summary := each.summary(k))]
    first, wanted = found[0]
    for holding, summary in found:
        if summary.shape != wanted.shape:
            raise ScenarioError(
                f"{summary.key} in {holding.dump.path} has shape {list(summary.shape)}, but "
                f"{wanted.key} in {first.dump.path} has {list(wanted.shape)}. Save whole tensors, "
                "not shards, from one model."
            )


def _drifted_copies(holdings: Sequence[Holding], kind: Kind, table: ErrorTable) -> Finding | None:
    """Copies that are kept in step are equal to the last bit, unless their formats differ."""
    present = [(each, summary.format) for each in holdings if (summary := each.summary(kind))]
    if len(present) < 2:
        return None
    (first, first_format), *others = present
    value = first.read(kind)
    for holding, own_format in others:
        formats = {first_format or "fp64", own_format or "fp64"}
        allowed = max(TOLERANCES[each] for each in formats) / 10 if len(formats) > 1 else 0.0
        error = relative_error(holding.read(kind), value)
        table.record(_PHASES[kind], holding.name, holding.device, error)
        if not error <= allowed:
            divergence = table.reject(_PHASES[kind], holding.name, holding.device, error)
            evidence = (
                f"The {_PHASES[kind]} of {holding.name} on device {holding.device} and of "
                f"{first.name} on device {first.device} differ by {error:.2g} (relative)."
            )
            return Finding(divergence, Diagnosis(Cause.TIE_COPIES_DIFFER, evidence))
    return None


def _result(ties: list[list[Holding]], were_stated: bool) -> Parity:
    names = [_names(tie) for tie in ties]
    listed = "; ".join(" = ".join(each) for each in names[:5]) + ("; ..." if names[5:] else "")
    note = f"{'Ties' if were_stated else 'Ties found'}: {listed or 'none'}."
    return Parity(verdict="inconclusive", message="", basis="tensors", ties=names, notes=[note])


def among_ranks(dumps: list[Dump], stated: list[list[str]], framework: str) -> Parity:
    holdings = _holdings(dumps)
    links: list[Sequence[Holding]] = [[h for h in holdings if h.name in names] for names in stated]
    links = links or [*tie_finding.copies_among_ranks(holdings)]
    ties = [group for group in tie_finding.connected(holdings, links) if len(group) > 1]
    for tie in ties:
        _check_shapes(tie)
    result, table = _result(ties, bool(stated)), ErrorTable(Precision("fp64", slack=math.inf))
    example = tie_finding.likely_pair(holdings) or "NAME=NAME"
    result.message = (
        "The copies are equal, but so they would be after an averaged gradient. Give a reference."
        if any(len({each.device for each in tie}) > 1 for tie in ties)
        else "No weight seems to have copies on two ranks, but copies that never were equal look "
        f"unrelated. Give a reference, or name them: --tie {example}"
    )
    numbers = {dump.device or 0 for dump in dumps}
    if (gap := min(set(range(len(numbers) + 1)) - numbers)) < max(numbers):
        result.warnings.append(f"There is no file for rank {gap}, so its copies are not checked.")
    drifted = [found for k in _KINDS for tie in ties if (found := _drifted_copies(tie, k, table))]
    if drifted:
        drifted[0].write_to(result, framework)
    result.checks = table.checks
    hidden = (Cause.TIE_AVERAGED, Cause.TIE_SCALED_TWICE, *_NEED_SEVERAL, *_NEED_CLIPPING)
    result.unexercised = [cause.value for cause in (*hidden, Cause.RECOMPUTE_RNG_DIFFERS)]
    return result


class AgainstReference:
    def __init__(
        self,
        dumps: list[Dump],
        reference: Dump,
        stated: list[list[str]],
        precision: str,
        micro_batches: int | None,
    ):
        self._dumps, self._reference, self._stated = dumps, reference, stated
        self._precision, self._micro_batches = precision, micro_batches
        self._table = ErrorTable(Precision(precision, micro_batches or 128))
        self._kinds = [
            kind
            for kind in _KINDS
            if reference.tensors[kind] and any(dump.tensors[kind] for dump in dumps)
        ]
        """What both sides have saved."""
        if not self._kinds:
            message = f"one of {reference.path} and the ranks has only weights, and the other only"
            raise ScenarioError(f"{message} gradients. Save weight/<name> and grad/<name> in all.")
        self._weights = list(self._matched())

    def _matched(self) -> Iterator[_Weight]:
        reference, holdings = self._reference, _holdings(self._dumps)
        by_name: dict[str, list[Holding]] = {name: [] for name in reference.names}
        for holding in holdings:
            by_name.setdefault(holding.name, []).append(holding)
        known = set(reference.names)
        links = [*self._stated, *tie_finding.ties_in_reference(reference)]
        for holding in (each for each in holdings if each.name not in known):
            links.append([holding.name, *tie_finding.twins_in_reference(reference, holding)])
        if missing := [name for name in reference.names if not by_name[name]]:
            more = f" or {len(missing) - 1} more of its tensors" if missing[1:] else ""
            hint = "Is a rank's file missing?"
            if strays := [name for name in by_name if name not in known]:
                hint = f"The ranks have other names, such as {strays[0]}. Use the whole model's."
            raise ScenarioError(f"no rank has {reference.path}'s {missing[0]}{more}. {hint}")
        for names in tie_finding.connected(by_name, links):
            own = sorted((each for n in names for each in by_name[n]), key=lambda h: h.device)
            wanted = [Holding(reference, name) for name in names if name in known]
            if not wanted:
                hint = suggest(names[0], reference.names, 5)
                message = f"{own[0]} is not in {reference.path}. {hint}"
                raise ScenarioError(f"{message} If it is a tied weight's other name, use --tie.")
            _check_shapes([*wanted, *own])
            self._check_kinds(wanted, own)
            yield _Weight(wanted[0], own)

    def _check_kinds(self, wanted: list[Holding], own: list[Holding]) -> None:
        for kind in self._kinds:
            has = [each for each in (*wanted, *own) if each.summary(kind)]
            if has and (lacks := [each for each in (*wanted, *own) if each not in has]):
                raise ScenarioError(
                    f"{lacks[0].dump.path} has no {kind}/{lacks[0].name}, though "
                    f"{has[0].dump.path} has {kind}/{has[0].name}. Save both after the backward "
                    "pass and before the update, with the same weights frozen."
                )
            prints = {each.fingerprint for holding in wanted if (each := holding.summary(kind))}
            if len(prints) > 1 and all(math.isfinite(size) for _, size, _ in prints):
                names = " and ".join(_names(wanted))
                message = f"{names} differ in {self._reference.path}, so they are not tied there."
                raise ScenarioError(
                    f"{message} Tie them in the reference, or check the names.", "--tie"
                )

    def result(self, framework: str, progress: Progress) -> Parity:
        ties = [each.holdings for each in self._weights if len(each.holdings) > 1]
        result = _result(ties, bool(self._stated))
        tolerance = self._table.tolerance
        result.notes.append(
            f"Compared as {self._precision}, to a relative error of {tolerance:.2g}."
        )
        result.unexercised = self._unexercised(ties)
        summaries = (each for kind in self._reference.tensors.values() for each in kind.values())
        if broken := next((each.key for each in summaries if not math.isfinite(each.norm)), None):
            result.message = f"The reference's {broken} is not finite."
            return result
        finding = self._on_weights() if "weight" in self._kinds else None
        if "grad" in self._kinds and not finding:
            finding = self._on_gradients(progress)
        result.checks = self._table.checks
        if finding:
            finding.write_to(result, framework)
        elif "grad" not in self._kinds:
            result.message = (
                "The weights match, but most faults show only in gradients. Save those too."
            )
        elif all(each.is_constant for each in self._reference.tensors["grad"].values()):
            result.message = "The reference's gradients are constant. Save them after backward."
        else:
            result.verdict, result.message = "pass", "The ranks have what one device computes."
        return result

    def _on_weights(self) -> Finding | None:
        wrong, drifted, is_only_in_ties = [], list[Finding](), True
        for wanted, holdings in (each for each in self._weights if each.wanted.summary("weight")):
            value = wanted.read("weight")
            for holding in holdings:
                error = relative_error(holding.read("weight"), value)
                self._table.record("weights", holding.name, holding.device, error)
                # Weights are not computed in this step, so they are held to a closer limit.
                if not error <= self._table.tolerance / 10:
                    wrong.append(self._table.reject("weights", holding.name, holding.device, error))
                    is_only_in_ties &= len(holdings) > 1
            drifted += filter(None, [_drifted_copies(holdings, "weight", self._table)])
        if drifted and is_only_in_ties:
            evidence = f"{drifted[0].diagnosis.evidence} Every untied weight is the reference's."
            divergence = wrong[0] if wrong else drifted[0].divergence
            return Finding(divergence, Diagnosis(Cause.TIE_INIT_DIFFERS, evidence))
        if drifted or not wrong:
            return next(iter(drifted), None)
        evidence = (
            f"{len(wrong)} weights are not the reference's, so their gradients cannot be judged. "
            "Start both runs from the same weights, and save before the update."
        )
        return Finding(wrong[0], Diagnosis(Cause.UNKNOWN, evidence))

    def _on_gradients(self, progress: Progress) -> Finding | None:
        summaries, precision = self._reference.tensors["grad"], self._table.precision
        level = noise_level((each.norm, math.prod(each.shape)) for each in summaries.values())
        examined: list[WeightEvidence] = []
        for wanted, holdings in (each for each in self._weights if each.wanted.summary("grad")):
            progress("comparing", len(examined), len(self._weights))
            held = [GradientCopy(each.name, each.device, each.read("grad")) for each in holdings]
            value, is_shared = wanted.read("grad"), len({h.device for h in held}) < len(held)
            examined.append(
                examine(
                    wanted.name, held, value, level * math.sqrt(value.size), precision, is_shared
                )
            )
        copies = [copy for each in examined for copy in each.copies]
        entered = [self._table.record("gradients", c.name, c.device, c.fit.error()) for c in copies]
        gradients = Evidence(examined, precision, self._micro_batches)
        if not (worst_symptom(gradients) or twice_in_norm(gradients)):
            return None
        worst = max(copies, key=lambda copy: copy.fit.error())
        divergence = next(filter(None, entered), None) or self._table.reject(
            "gradients", worst.name, worst.device, worst.fit.error()
        )
        cause, evidence = diagnose(gradients)
        if cause is Cause.UNKNOWN:
            evidence += self._what_to_check(copies, divergence)
        return Finding(divergence, Diagnosis(cause, evidence))

    def _what_to_check(self, copies: list[CopyFit], divergence: Divergence) -> str:
        tolerance, errors = self._table.tolerance, [copy.fit.error() for copy in copies]
        if not math.isfinite(divergence.relative_error):
            return f" That of {divergence.tensor} is not finite, or is zero in the reference."
        widest = _tolerance(self._precision, limits.ACTIONS)
        if not self._micro_batches and tolerance < max(errors) <= widest:
            return " Sums over many micro-batches can round as much: give --micro-batches."
        if sum(error > tolerance for error in errors) <= len(errors) / 2:
            return ""
        if right := [c for c in copies if c.fit.is_above_noise and c.fit.error() <= tolerance / 10]:
            return (
                f" That of {right[-1].name} is right, which points to the backward pass. If it "
                "recomputes, check that it draws the same dropout masks (recompute-rng-differs)."
            )
        return (
            " Check that both runs had the same data, dropout masks and averaging over targets "
            "(mean-of-means). If they computed in a narrower format than they saved, give "
            "--precision."
        )

    def _unexercised(self, ties: list[list[Holding]]) -> list[str]:
        """Files do not say whether the run clipped, padded or recomputed."""
        devices = [[each.device for each in tie] for tie in ties]
        has_copies = any(len(set(each)) > 1 for each in devices)
        has_gradients, several = "grad" in self._kinds, self._micro_batches != 1
        shares = any(len(set(each)) < len(each) for each in devices)
        could_show = (
            {Cause.TIE_INIT_DIFFERS: has_copies and "weight" in self._kinds}
            | dict.fromkeys((*_NEED_COPIES, Cause.TIE_TWICE_IN_NORM), has_copies and has_gradients)
            | {Cause.TIE_SCALED_TWICE: shares and several and has_gradients}
            | dict.fromkeys(_NEED_SEVERAL, several and has_gradients)
            | {Cause.CLIP_NORM_PER_STAGE: len(self._dumps) > 1 and has_gradients}
            | {Cause.RECOMPUTE_RNG_DIFFERS: has_gradients}
        )
        return [cause.value for cause, shows in could_show.items() if not shows]

"""Comparing the ranks with each other, where there is no reference."""

import math
from collections.abc import Sequence

from pipesim.errors import ScenarioError
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.real import tie_finding
from pipesim.parity.real.runs import HeldWeight, RunFiles
from pipesim.parity.result import Parity

_PHASES = {"weight": "weights", "grad": "gradients"}
_NEED_A_REFERENCE = (
    Cause.TIE_AVERAGED,
    Cause.TIE_SCALED_TWICE,
    Cause.MEAN_OF_MEANS,
    Cause.LOSS_NOT_SCALED,
    Cause.LOSS_SCALED_PER_STAGE,
    Cause.TIE_TWICE_IN_NORM,
    Cause.CLIP_NORM_PER_STAGE,
    Cause.RECOMPUTE_RNG_DIFFERS,
)
_MOST_TIES_SHOWN = 5


def result_with(ties: list[list[str]], were_stated: bool) -> Parity:
    listed = "; ".join(" = ".join(each) for each in ties[:_MOST_TIES_SHOWN])
    listed += "; ..." if ties[_MOST_TIES_SHOWN:] else ""
    note = f"{'Ties' if were_stated else 'Ties found'}: {listed or 'none'}."
    return Parity(verdict="inconclusive", message="", basis="tensors", ties=ties, notes=[note])


def among_ranks(run: RunFiles, stated: list[list[str]], framework: str) -> Parity:
    weights = run.weights
    # A tie may name only a recorded weight's aliases, which have no tensors of their own.
    held = ([each for each in weights if each.name in tie] for tie in stated)
    links: list[Sequence[HeldWeight]] = list(filter(None, held))
    for first, *others in links:
        if other := next((each for each in others if each.shape != first.shape), None):
            shapes = f"{first} has shape {list(first.shape)}, but {other} has {list(other.shape)}."
            raise ScenarioError(shapes, "--tie")
    if stated:  # tensor ranks have one name for different shards, so each is paired in order
        links = [pair for tie in links for pair in _pairs(tie)]
    else:
        links = [*tie_finding.copies_among_ranks(weights)]
    pp_rank = tie_finding.stages_by_overlap(
        {rank.number: {each.name for each in rank.weights} for rank in run.ranks}
    )
    links += [] if stated else _constant_replicas(weights, links, pp_rank)
    groups = [group for group in tie_finding.connected(weights, links) if len(group) > 1]
    ties = [g for g in groups if len({(pp_rank[each.device], each.name) for each in g}) > 1]
    named = [tuple(dict.fromkeys(each.name for each in tie)) for tie in ties]
    result = result_with([list(each) for each in dict.fromkeys(named)], bool(stated))
    result.message = (
        "The copies are equal, but so they would be after an averaged gradient. Give a reference."
        if any(len({each.device for each in group}) > 1 for group in groups)
        else "No weight seems to have copies on two ranks, but copies that never were equal look "
        "unrelated. Give a reference, or name them: "
        f"--tie {tie_finding.likely_pair(weights) or 'NAME=NAME'}"
    )
    if (gap := run.missing_rank) is not None:
        result.warnings.append(f"There is no file for rank {gap}, so its copies are not checked.")
    table, findings = ErrorTable(Precision("fp64", slack=math.inf)), []
    tied = {tie[0] for tie in ties}
    for step in range(run.steps):
        table.step = step
        findings += [_drifted(g, kind, g[0] in tied, table) for kind in _PHASES for g in groups]
    if finding := next(filter(None, findings), None):
        finding.write_to(result, framework)
    result.checks, result.unexercised = table.checks, [each.value for each in _NEED_A_REFERENCE]
    result.errors = table.errors
    return result


def _pairs(tie: Sequence[HeldWeight]) -> list[Sequence[HeldWeight]]:
    by_name = [[each for each in tie if each.name == name] for name in {w.name for w in tie}]
    is_even = len(by_name) > 1 and len(set(map(len, by_name))) == 1
    return list(zip(*by_name, strict=True)) if is_even else [tie]


def _constant_replicas(
    weights: list[HeldWeight], links: list[Sequence[HeldWeight]], pp_rank: dict[int, int]
) -> list[Sequence[HeldWeight]]:
    """Norms that have not yet moved, on the ranks of one stage.

    Two of them could be shards of one norm, or belong to stages with their own layer numbers. So
    they count only if they are as wide as any vector, on ranks that are seen to be one stage.
    """
    alike = {(a.device, b.device) for a, b in links if a.name == b.name}
    widths = {(each.device, each.shape[-1]) for each in weights if len(each.shape) > 1}
    found: dict[tuple[int, str], list[HeldWeight]] = {}
    for weight in weights:
        summary = weight.summary("weight")
        is_wide = (weight.device, weight.size) in widths
        if summary and summary.is_constant and summary.norm and is_wide:
            found.setdefault((pp_rank[weight.device], weight.name), []).append(weight)
    return [
        (first, other)
        for first, *others in found.values()
        for other in others
        if (first.device, other.device) in alike or not names.numbers_in(first.name)
    ]


def _drifted(
    copies: Sequence[HeldWeight], kind: str, is_tie: bool, table: ErrorTable
) -> Finding | None:
    """Copies that are kept in step are equal to the last bit, unless their formats differ."""
    step, phase = table.step, _PHASES[kind]
    present = [each for each in copies if each.has(kind, step)]
    for other in present[1:]:
        first = present[0]
        if kind == "grad" and other.optimized(step) != first.optimized(step):
            continue
        formats = {each.facts().format for each in (first, other)}
        allowed = max(Precision(name).copy_tolerance for name in formats) if len(formats) > 1 else 0
        a, b = other.read(kind, step), first.read(kind, step)
        error = relative_error(a, b) if a.shape == b.shape else math.inf
        table.record(phase, other.name, other.device, error)
        for each in (first, other):  # either may be the wrong one
            table.locate(phase, each.name, each.name, each.device, error)
        if not error <= allowed:
            evidence = f"The {phase} of {other} and of {first} differ by {error:.2g} (relative)."
            cause = Cause.REPLICA_NOT_REDUCED if kind == "grad" else Cause.UNKNOWN
            return Finding(
                table.reject(phase, other.name, other.device, error),
                Diagnosis(Cause.TIE_COPIES_DIFFER if is_tie else cause, evidence),
            )
    return None

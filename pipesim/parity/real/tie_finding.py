"""Which names in a real run's files are one weight."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from pipesim.errors import ScenarioError, suggest
from pipesim.parity.diagnosis.names import block_of, is_in_a_block, pattern_of
from pipesim.parity.real.dumps import Summary
from pipesim.parity.real.runs import HeldWeight

_T = TypeVar("_T", bound=Hashable)

_CHANCE_DEVIATIONS = 6
_LEAST_CORRELATION, _ENOUGH_CORRELATION = 0.5, 0.999


def connected(items: Iterable[_T], links: Iterable[Sequence[_T]]) -> list[list[_T]]:
    """The items in groups, each with all that it is linked to."""
    group_of = {item: [item] for item in items}
    for first, *others in filter(None, links):
        for other in others:
            if (group := group_of[first]) is not group_of[other]:
                group += group_of[other]
                group_of |= dict.fromkeys(group, group)
    return list({id(group): group for group in group_of.values()}.values())


def stated_ties(ties: Iterable[str | Sequence[str]], known: Sequence[str]) -> list[list[str]]:
    groups = []
    for tie in [ties] if isinstance(ties, str) else ties:
        written = tie.split("=") if isinstance(tie, str) else tie
        names = [name.strip().removeprefix("weight/").removeprefix("grad/") for name in written]
        if len(names) < 2:
            raise ScenarioError(
                f"{tie!r} needs two names, as in wte.weight=lm_head.weight.", "--tie"
            )
        for name in names:
            if name not in known:
                raise ScenarioError(f"no file has {name!r}. {suggest(name, known, 8)}", "--tie")
        groups.append(names)
    return groups


def fingerprint(weight: HeldWeight) -> Hashable:
    summaries = (weight.summary(kind) for kind in ("weight", "grad"))
    return tuple(each and each.fingerprint for each in summaries)


def ties_in_reference(weights: Sequence[HeldWeight]) -> list[list[HeldWeight]]:
    """Names with the same value and the same gradient.

    Untied norms start out equal, and two biases that are added together get equal gradients. So
    a constant weight counts only beside a tie that is certain, in the same blocks.
    """
    alike = defaultdict(list)
    for weight in weights:
        alike[fingerprint(weight)].append(weight)
    certain, doubtful = [], []
    for group in (group for group in alike.values() if len(group) > 1):
        first = group[0].summary("weight") or group[0].summary("grad")
        if first and not first.is_constant:
            certain.append(group)
        elif group[0].has("grad"):
            doubtful.append(group)
    tied_blocks = [_blocks(group) for group in certain]
    return certain + [group for group in doubtful if _blocks(group) in tied_blocks]


def _blocks(weights: Iterable[HeldWeight]) -> set[str]:
    return {block_of(weight.name) for weight in weights}


def _by_shape(weights: Sequence[HeldWeight]) -> list[list[tuple[HeldWeight, Summary]]]:
    by_shape = defaultdict(list)
    for weight in weights:
        if (summary := weight.summary("weight")) and summary.format and not summary.is_constant:
            by_shape[weight.shape, summary.shape].append((weight, summary))
    return list(by_shape.values())


def copies_among_ranks(weights: Sequence[HeldWeight]) -> Iterator[tuple[HeldWeight, HeldWeight]]:
    """With no reference: weights on different ranks that are far too alike for chance."""
    for group in _by_shape(weights):
        samples = np.array([summary.sample for _, summary in group])
        likeness = np.triu(np.atleast_2d(np.corrcoef(samples)), 1)
        chance = _CHANCE_DEVIATIONS / math.sqrt(samples.shape[1])
        for i, j in np.argwhere(
            likeness > np.clip(chance, _LEAST_CORRELATION, _ENOUGH_CORRELATION)
        ):
            (a, of_a), (b, of_b) = group[i], group[j]
            # Trained norms of neighbouring layers are much alike, so vectors need more than that.
            is_sure = len(a.shape) > 1 or a.name == b.name or of_a.fingerprint == of_b.fingerprint
            if a.rank is not b.rank and is_sure and not _may_be_clones(a, b):
                yield a, b


def likely_pair(weights: Sequence[HeldWeight]) -> str | None:
    """The largest matrices of a shape that only two ranks have, as an embedding and a head are."""
    pairs = [(group[0][0], group[1][0]) for group in _by_shape(weights) if len(group) == 2]
    named = {
        a.size: f"{a.name}={b.name}"
        for a, b in pairs
        if len(a.shape) > 1 and a.rank is not b.rank and not _may_be_clones(a, b)
    }
    return named[max(named)] if named else None


def _may_be_clones(a: HeldWeight, b: HeldWeight) -> bool:
    """Blocks made with deepcopy start out equal too, and then go their own ways."""
    return a.name != b.name and is_in_a_block(a.name) and pattern_of(a.name) == pattern_of(b.name)


def stages_by_overlap(held: dict[int, set[_T]]) -> dict[int, int]:
    """Each rank's pipeline rank. Those that hold nearly the same weights are one stage."""
    distinct = list(dict.fromkeys(frozenset(each) for each in held.values()))
    links = [(a, b) for a in distinct for b in distinct if 4 * len(a & b) > 3 * len(a | b)]
    number_of = {own: n for n, group in enumerate(connected(distinct, links)) for own in group}
    return {rank: number_of[frozenset(own)] for rank, own in held.items()}

"""Which names in a real run's files are one weight."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from pipesim.errors import ScenarioError, suggest
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.names import block_of, is_in_a_block, pattern_of
from pipesim.parity.real.dumps import Summary
from pipesim.parity.real.runs import HeldWeight

_T = TypeVar("_T", bound=Hashable)

_CHANCE_DEVIATIONS = 6
_LEAST_CORRELATION, _ENOUGH_CORRELATION = 0.5, 0.999
_PAIRS_AT_ONCE = 2**20


def connected(items: Iterable[_T], links: Iterable[Sequence[_T]]) -> list[list[_T]]:
    """The items in groups, each with all that it is linked to."""
    group_of = {item: [item] for item in items}
    for first, *others in filter(None, links):
        for other in others:
            if (group := group_of[first]) is not (joining := group_of[other]):
                group += joining
                group_of |= dict.fromkeys(joining, group)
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
        held = [weight for weight, _ in group]
        ranks, names = _numbered(w.device for w in held), _numbered(w.name for w in held)
        kinds = _numbered(_kind_of(weight) for weight in held)
        values = _numbered((summary.norm, hash(summary.fingerprint)) for _, summary in group)
        for a, b in _correlated([summary.sample for _, summary in group]):
            # Trained norms of neighbouring layers are much alike, so vectors need more than that.
            is_sure = (len(held[0].shape) > 1) | (values[a] == values[b])
            is_copy = (names[a] == names[b]) | (is_sure & (kinds[a] != kinds[b]))
            is_copy &= ranks[a] != ranks[b]
            yield from ((held[i], held[j]) for i, j in zip(a[is_copy], b[is_copy], strict=True))


def _numbered(items: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items])


def _correlated(samples: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    """The indices of such pairs, a few rows of the table of correlations at a time."""
    units = np.empty((len(samples), len(samples[0])), np.float32)
    for unit, sample in zip(units, samples, strict=True):
        centred = sample - sample.mean()
        unit[:] = centred / np.linalg.norm(centred)
    chance = _CHANCE_DEVIATIONS / math.sqrt(units.shape[1])
    least = min(max(chance, _LEAST_CORRELATION), _ENOUGH_CORRELATION)
    rows = max(1, _PAIRS_AT_ONCE // len(units))
    for first in range(0, len(units), rows):
        a, b = np.nonzero(units[first : first + rows] @ units[first:].T > least)
        yield first + a[a < b], first + b[a < b]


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
    return a.name != b.name and _kind_of(a) == _kind_of(b)


def _kind_of(weight: HeldWeight) -> str:
    """Blocks made with deepcopy start out equal too, and then go their own ways."""
    return pattern_of(weight.name) if is_in_a_block(weight.name) else weight.name


def stages_by_overlap(held: dict[int, set[_T]]) -> dict[int, int]:
    """Each rank's pipeline rank. Those that hold nearly the same weights are one stage."""
    distinct = list(dict.fromkeys(frozenset(each) for each in held.values()))
    links = [(a, b) for a in distinct for b in distinct if 4 * len(a & b) > 3 * len(a | b)]
    number_of = {own: n for n, group in enumerate(connected(distinct, links)) for own in group}
    return {rank: number_of[frozenset(own)] for rank, own in held.items()}

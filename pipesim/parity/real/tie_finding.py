"""Which names in a real run's files are one weight."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from pipesim.errors import ScenarioError, suggest
from pipesim.parity.real.dumps import Dump, Holding, Summary

_T = TypeVar("_T", bound=Hashable)


def connected(items: Iterable[_T], links: Iterable[Sequence[_T]]) -> list[list[_T]]:
    """The items in groups, each with all that it is linked to."""
    group_of = {item: [item] for item in items}
    for first, *others in links:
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


def ties_in_reference(reference: Dump) -> list[list[str]]:
    """Names with the same value and the same gradient.

    Untied norms start out equal, and two biases that are added together get equal gradients. So
    a constant weight counts only beside a tie that is certain, in the same blocks.
    """
    weights, gradients = reference.tensors["weight"], reference.tensors["grad"]
    alike: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name in reference.names:
        summaries = (each[name] for each in (weights, gradients) if name in each)
        alike[tuple(summary.fingerprint for summary in summaries)].append(name)
    certain, doubtful = [], []
    for names in (names for names in alike.values() if len(names) > 1):
        if not (weights.get(names[0]) or gradients[names[0]]).is_constant:
            certain.append(names)
        elif names[0] in gradients:
            doubtful.append(names)
    tied_blocks = [set(map(_block, names)) for names in certain]
    return certain + [names for names in doubtful if set(map(_block, names)) in tied_blocks]


def _block(name: str) -> str:
    """h.3 for h.3.mlp.0.weight. A name with no number gives its module."""
    return match[0] if (match := re.match(r".*?\.\d+(?=\.)", name)) else name.rpartition(".")[0]


def twins_in_reference(reference: Dump, holding: Holding) -> list[str]:
    """For a name that the reference lacks, as it does if its parameters were deduplicated."""
    own = holding.summary("weight")
    weights = reference.tensors["weight"].items()
    if own is None or own.is_constant:
        return []
    return [name for name, each in weights if each.fingerprint == own.fingerprint][:1]


def _by_shape(holdings: Sequence[Holding]) -> dict[tuple[int, ...], list[tuple[Holding, Summary]]]:
    by_shape = defaultdict(list)
    for holding in holdings:
        if (summary := holding.summary("weight")) and summary.format and not summary.is_constant:
            by_shape[summary.shape].append((holding, summary))
    return by_shape


def copies_among_ranks(holdings: Sequence[Holding]) -> Iterator[tuple[Holding, Holding]]:
    """With no reference: weights on different ranks that are far too alike for chance."""
    for shape, group in _by_shape(holdings).items():
        samples = np.array([summary.sample for _, summary in group])
        likeness = np.triu(np.atleast_2d(np.corrcoef(samples)), 1)
        threshold = np.clip(6 / math.sqrt(samples.shape[1]), 0.5, 0.999)
        for i, j in np.argwhere(likeness > threshold):
            (a, of_a), (b, of_b) = group[i], group[j]
            # Trained norms of neighbouring layers are much alike, so vectors need more than that.
            is_sure = len(shape) > 1 or a.name == b.name or of_a.fingerprint == of_b.fingerprint
            if a.dump is not b.dump and is_sure and not _may_be_clones(a, b):
                yield a, b


def likely_pair(holdings: Sequence[Holding]) -> str | None:
    """The largest matrices of a shape that only two ranks have, as an embedding and a head are."""
    pairs = {
        math.prod(shape): f"{group[0][0].name}={group[1][0].name}"
        for shape, group in _by_shape(holdings).items()
        if len(shape) > 1 and len(group) == 2 and group[0][0].dump is not group[1][0].dump
        if not _may_be_clones(group[0][0], group[1][0])
    }
    return pairs[max(pairs)] if pairs else None


def _may_be_clones(a: Holding, b: Holding) -> bool:
    """Blocks made with deepcopy start out equal too, and then go their own ways."""
    first, second = (re.sub(r"(?<=\.)\d+(?=\..*\.)", "", each.name) for each in (a, b))
    return a.name != b.name and first == second

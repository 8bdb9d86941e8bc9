"""Which of the reference's weights each tensor of a run is: by name, else by value."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from pipesim.parity.diagnosis import names
from pipesim.parity.real import by_name, tie_finding
from pipesim.parity.real.by_value import ValueIndex, is_distinctive
from pipesim.parity.real.placements import Placement, at_positions
from pipesim.parity.real.reference import Reference, unwrapped
from pipesim.parity.real.runs import HeldWeight, RunFiles
from pipesim.parity.real.sorting import distinct
from pipesim.progress import Progress

_ALIKE = 0.5
"""Gradients with a smaller cosine say nothing of which layer a weight belongs to."""
_COSINE_DIGITS = 4
_SIZE_RATIO = 30
"""Nor do gradients whose sizes differ by more, beyond what their ranks' others do."""


class Matching:
    """A `target` is a weight of the reference, and a `weight` a tensor of the run."""

    def __init__(self, run: RunFiles, reference: Reference, progress: Progress):
        self.run, self.reference = run, reference
        self.index = ValueIndex(reference.weights)
        self.placements: dict[HeldWeight, list[Placement]] = {t: [] for t in reference.weights}
        """By target."""
        self.differing: list[Placement] = []
        """Placed by their names, though their values are not the reference's."""
        self.strays: list[HeldWeight] = []
        """Not found in the reference at all."""
        self._on_rank: defaultdict[int, list[Placement]] = defaultdict(list)
        self._claims: Counter[tuple[HeldWeight, int]] = Counter()
        weights = [each for each in run.weights if each.size]
        undecided: list[tuple[HeldWeight, list[Placement]]] = []
        for done, weight in enumerate(weights):
            progress("matching", done, len(weights))
            found = self._by_value(weight)
            if found and not _overlap(found):
                self._add(found)
            else:
                undecided.append((weight, found))
        # Larger ones first: their gradients tell clones apart best, and the rest follow them.
        for weight, found in sorted(undecided, key=lambda pair: len(pair[0].shape) < 2):
            self._decide(weight, found)
        for own in self.placements.values():
            own.sort(key=lambda each: each.weight.device)

    def _add(self, placements: Iterable[Placement]) -> None:
        for each in placements:
            self.placements[each.target].append(each)
            self._on_rank[each.weight.device].append(each)
            self._claims[_claim(each)] += 1

    @cached_property
    def _globally_numbered(self) -> set[str]:
        """The patterns of names whose numbers are the reference's, and not each stage's own."""
        named = {self.reference.named(each.name) for each in self.run.weights}
        patterns = {each: names.pattern_of(each.name) for each in self.reference.weights}
        return set(patterns.values()) - {patterns[each] for each in patterns.keys() - named}

    def certainly_named(self, weight: HeldWeight) -> HeldWeight | None:
        target = self.reference.named(weight.name)
        is_certain = target and names.pattern_of(target.name) in self._globally_numbered
        return target if is_certain else None

    def _by_value(self, weight: HeldWeight) -> list[Placement]:
        named = self.certainly_named(weight)
        is_alike = named and named.shape == weight.shape
        if named and is_alike and (whole := at_positions(weight, named, None)).has_same_values:
            return [whole]
        if not (is_distinctive(weight) and self.reference.files.has("weight")):
            return []
        found = self.index.find(weight, self.reference.named(weight.name))
        if named and is_alike and self.reference.is_tied(named):  # its copies have one order
            return [each for each in found if each.target is not named]
        return found

    def _decide(self, weight: HeldWeight, clones: list[Placement]) -> None:
        placed, reference = self._on_rank[weight.device], self.reference
        named = self.certainly_named(weight)
        likely = [named] if named else by_name.targets_beside(weight, placed, reference)
        if clones:
            options = [each for each in clones if each.target in likely] or clones
            while options:  # a fused tensor has a choice for each of its parts
                self._add([best := max(options, key=self._merit)])
                options = [each for each in options if not _overlap([best, each])]
            return
        beside = by_name.beside_its_matrix(weight, placed, reference)
        if beside and all(each.has_same_values for each in beside):
            self._add(beside)
            return
        for targets in (likely, reference.weights) if len(likely) != 1 else (likely,):
            if options := self._equal_slices(weight, targets):
                self._add([max(options, key=self._merit)])
                return
        self._give_up(weight, likely[0] if len(likely) == 1 else reference.named(weight.name))

    def _equal_slices(self, weight: HeldWeight, targets: list[HeldWeight]) -> list[Placement]:
        if len(targets) > 1:  # without a name to go by, only the likelier kinds
            if not weight.has("weight"):
                return []
            is_plain = not is_distinctive(weight)
            targets = [
                t
                for t in targets
                if len(t.shape) == len(weight.shape) and t.size >= weight.size
                if t.shape == weight.shape or (is_plain and not is_distinctive(t))
            ]
        options = (each for target in targets for each in by_name.slices_of(weight, target))
        equal = [each for each in options if each.has_same_values]
        # A short last shard also fits as a padded one, on so few values that any gradient is alike.
        return [each for each in equal if each.has_all_of_the_gradient] or equal

    def _merit(self, option: Placement) -> tuple[float, ...]:
        """Ranks places whose values fit equally well: by the gradient, then by shape and name."""
        weight, target = option.weight, option.target
        # A shard of a key bias has only rounding for a gradient, which may resemble any by chance.
        is_comparable = 1 / _SIZE_RATIO < option.gradient_size_ratio() < _SIZE_RATIO
        likeness = round(option.gradient_likeness(), _COSINE_DIGITS) * is_comparable
        is_numbered = bool(names.numbers_in(weight.name)) == bool(names.numbers_in(target.name))
        ending = max(
            by_name.shared_parts(names.pattern_of(weight.name), names.pattern_of(name), True)
            for name in self.reference.names[target]
        )
        return (
            likeness if likeness > _ALIKE else 0.0,
            weight.shape == target.shape,
            ending,
            is_comparable,
            -self._claims[_claim(option)],
            is_numbered,
        )

    def _give_up(self, weight: HeldWeight, target: HeldWeight | None) -> None:
        tied = [each for each in self.reference.weights if self.reference.is_tied(each)]
        alike = [each for each in tied if each.shape == weight.shape and len(each.shape) > 1]
        target = target or (alike[0] if len(alike) == 1 else None)
        if target and (option := next(by_name.slices_of(weight, target), None)):
            self.differing.append(option)
        else:
            self.strays.append(weight)

    @cached_property
    def parts(self) -> Counter[HeldWeight]:
        """How many of the reference's weights each tensor has values of: several, if fused."""
        return Counter(each.weight for each in self.all)

    @cached_property
    def all(self) -> list[Placement]:
        return [each for own in self.placements.values() for each in own]

    @cached_property
    def used(self) -> list[Placement]:
        return [each for each in self.all if not self.is_spare(each)]

    def is_spare(self, placement: Placement) -> bool:
        """A copy that a rank holds but does not use, as PyTorch's `pipeline()` leaves of a tie."""
        weight = placement.weight
        if weight.rank.steps[0].is_recording and weight.facts().use is not None:
            return False
        if placement.target.has("grad") and self.run.has("grad"):
            return not weight.has("grad")
        return weight.rank.steps[0].is_recording and placement.target.facts().use is not None

    @cached_property
    def pp_rank(self) -> dict[int, int]:
        """By rank. The ranks of one stage hold the same weights, or shards of them."""
        held: dict[int, set[tuple[HeldWeight, str]]] = {r.number: set() for r in self.run.ranks}
        for each in (*self.all, *self.differing):
            if not (names.is_expert(each.target.name) or self.is_spare(each)):
                held[each.weight.device].add((each.target, unwrapped(each.weight.name)))
        stages = tie_finding.stages_by_overlap(held)
        # Stages that share all their blocks, each under its own numbers, look like replicas.
        least, seen = min(Counter(stages.values()).values()), Counter[int]()
        keys = {}
        for rank, stage in stages.items():
            is_shared = all(self.reference.is_tied(target) for target, _ in held[rank])
            keys[rank] = stage, seen[stage] // least if is_shared else 0
            seen[stage] += 1
        numbers = list(dict.fromkeys(keys.values()))
        return {rank: numbers.index(key) for rank, key in keys.items()}

    @property
    def ranks_per_stage(self) -> list[int]:
        return list(Counter(self.pp_rank.values()).values())

    def use_of(self, placement: Placement) -> tuple[int, str]:
        """Its pipeline rank and its name there, which its replicas and its other shards share."""
        return self.pp_rank[placement.weight.device], placement.weight.name

    def uses(self, target: HeldWeight) -> list[tuple[int, str]]:
        """Its pipeline ranks and its names there. Replicas and shards count once."""
        own = [*self.placements[target], *(p for p in self.differing if p.target is target)]
        return list(
            dict.fromkeys(
                (self.pp_rank[each.weight.device], unwrapped(name))
                for each in own
                if not self.is_spare(each)
                for name in (each.weight.name, *each.weight.facts().aliases)
            )
        )


def _claim(placement: Placement) -> tuple[HeldWeight, int]:
    wanted = placement.wanted
    return placement.target, int(wanted[0]) if wanted is not None and len(wanted) else 0


def _overlap(placements: list[Placement]) -> bool:
    """Whether several claim the same values of the run's tensor, as clones in the reference do."""
    if len(placements) < 2:
        return False
    if any(each.own is None for each in placements):
        return True
    own = np.concatenate([each.own for each in placements if each.own is not None])
    return len(distinct(own)) < (1 - _ALIKE / len(placements)) * len(own)

"""The reference's weights, each once, and the names that lead to them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from pipesim.errors import ScenarioError
from pipesim.parity.diagnosis.measures import noise_level
from pipesim.parity.real import tie_finding
from pipesim.parity.real.runs import HeldWeight, RunFiles

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")


def unwrapped(name: str) -> str:
    """Without what DDP, FSDP, activation checkpointing and torch.compile put into it."""
    return _WRAPPERS.sub("", name)


def _tails(name: str) -> Iterator[str]:
    """The name, then less one prefix after another. A layer's number and its list are no prefix."""
    parts = unwrapped(name).split(".")
    for start in range(max(1, len(parts) - 1)):
        yield ".".join(parts[start:])
        if any(part.isdigit() for part in parts[start : start + 2]):
            return


class Reference:
    def __init__(self, files: RunFiles, stated: list[list[str]]):
        self.files, self.rank = files, files.ranks[0]
        held = self.rank.weights
        prints = [list(map(tie_finding.fingerprint, rank.weights)) for rank in files.ranks]
        is_partial = any(len(each.optimized(0)) < each.stored_count for each in held)
        if is_partial or (len(prints) > 1 and any(each != prints[0] for each in prints)):
            raise ScenarioError(
                "the reference is split over several ranks. It must hold the whole model, and its "
                "whole gradient, in one process.",
                "--reference",
            )
        links = [[each for each in held if each.name in tie] for tie in stated]
        for link in links:
            is_finite = all(math.isfinite(each.gradient_norm(0)) for each in link)
            if len(set(map(tie_finding.fingerprint, link))) > 1 and is_finite:
                which = " and ".join(each.name for each in link)
                raise ScenarioError(
                    f"{which} differ in {self.rank.steps[0].path}, so they are not tied there. "
                    "Tie them in the reference, or check the names.",
                    "--tie",
                )
        # A recording knows which names are one Parameter.
        links += [] if files.is_recording else tie_finding.ties_in_reference(held)
        self.names: dict[HeldWeight, list[str]] = {}
        """Several for a tied weight."""
        for group in tie_finding.connected(held, links):
            own = [name for each in group for name in (each.name, *each.facts().aliases)]
            own += [name for tie in stated if not set(tie).isdisjoint(own) for name in tie]
            self.names[group[0]] = list(dict.fromkeys(own))
        self.weights = list(self.names)
        self._by_name = {unwrapped(n): each for each, own in self.names.items() for n in own}
        self._by_tail: defaultdict[str, set[HeldWeight]] = defaultdict(set)
        for name, weight in self._by_name.items():
            for tail in _tails(name):
                self._by_tail[tail].add(weight)

    def named(self, name: str) -> HeldWeight | None:
        """Either side may have a prefix that the other lacks."""
        tails = list(_tails(name))
        if exact := next((self._by_name[tail] for tail in tails if tail in self._by_name), None):
            return exact
        found = next((self._by_tail[tail] for tail in tails if tail in self._by_tail), set())
        return next(iter(found)) if len(found) == 1 else None

    def noise_level(self, step: int) -> float:
        return noise_level((each.gradient_norm(step), each.size) for each in self.weights)

    def is_tied(self, weight: HeldWeight) -> bool:
        return len(self.names[weight]) > 1

"""What a run shows of itself while a step is under way: tensors, and where they are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pipesim.ops.tensors import Gradient


class Place(NamedTuple):
    pp_rank: int
    rank: int
    """Among the devices of that pipeline rank."""
    replica: int
    stage: int
    micro_batch: int


class Address(NamedTuple):
    """Of the tensors that go from one stage to another, between counterpart devices."""

    source: int
    target: int
    is_gradient: bool
    micro_batch: int


class LossTerm(NamedTuple):
    """A loss that has been summed over some of the step's targets."""

    targets: int
    share: float
    """What the sum is multiplied by, to give its part of the step's loss."""
    shard: int
    """Which context rank's tokens these are. 0 if they are the whole micro-batch."""


class Hooks:
    """Called with a device's tensors, to which it must not write. These defaults do nothing."""

    def computed(
        self, place: Place, weights: Mapping[str, Any], leaving: Mapping[str, Any]
    ) -> None:
        """A forward pass has ended. `weights` are the device's, as the pass read them."""

    def sent(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        """A stage has made these tensors for another."""

    def received(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        """A stage is about to compute with these."""

    def scored(self, place: Place, loss: str, score: LossTerm) -> None:
        """A device has added to its loss."""

    def recomputed(self, place: Place, layer: str, first: Any, second: Any) -> None:
        """A backward pass has computed a result of the forward pass again."""

    def contributed(self, place: Place, weight: str, gradient: Gradient) -> None:
        """One use of a weight has given its gradient for one micro-batch."""

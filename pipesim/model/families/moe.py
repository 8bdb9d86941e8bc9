"""What an expert layer is made of. It takes the place of a block's feed-forward network."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pipesim.errors import ScenarioError
from pipesim.model.divisors import require_divisor
from pipesim.ops.routing import Routing

if TYPE_CHECKING:
    from pipesim.model.families.blocks import Sizes

EXPERT_KEYS = (
    *("experts", "experts_per_token", "expert_ffn", "shared_ffn", "expert_groups"),
    *("groups_per_token", "renormalize_routing", "routing_scale", "aux_loss"),
)
"""Of `model.transformer`."""


class Clamp(NamedTuple):
    """Of gpt-oss's gated unit."""

    limit: float
    alpha: float


class MoeSpec(NamedTuple):
    experts: int
    width: int
    activation: str
    routing: Routing
    shared_width: int = 0
    """Of the shared expert, which every token goes through. 0 for none."""
    gates_shared: bool = False
    """Whether a sigmoid of each token scales the shared expert's result."""
    scales_input: bool = False
    """Whether the routing weights apply before the experts, and not after."""
    correction_bias: bool = False
    """Whether a buffer is added to the scores, for the choice of experts alone."""
    bias: bool = False
    """On the router and on the routed experts."""
    clamp: Clamp | None = None

    @classmethod
    def of(cls, sizes: "Sizes", **routing: Any) -> Self:
        """`routing` has the fields of `Routing` that the sizes do not."""
        assert sizes.experts
        assert sizes.experts_per_token
        groups = sizes.expert_groups or 1
        own = Routing(
            sizes.experts_per_token,
            renormalize=sizes.renormalize_routing is not False,
            scale=sizes.routing_scale or 1.0,
            groups=groups,
            top_groups=sizes.groups_per_token or groups,
            **routing,
        )
        width = sizes.expert_ffn or sizes.ffn
        return cls(sizes.experts, width, sizes.activation, own, sizes.shared_ffn or 0)

    def check(self, key: str) -> None:
        routing = self.routing
        require_divisor(routing.groups, self.experts, "experts", f"{key}.expert_groups")
        if routing.top_groups > routing.groups:
            message = f"is {routing.top_groups}, but there are {routing.groups} groups. Lower it."
            raise ScenarioError(message, f"{key}.groups_per_token")
        if routing.top_k > (reachable := self.experts // routing.groups * routing.top_groups):
            message = f"is {routing.top_k}, but a token has {reachable} experts to choose from."
            raise ScenarioError(f"{message} Lower it.", f"{key}.experts_per_token")

"""A router: which experts each token goes to, how much each counts, and how even their load is.

Logits are [batch, seq, experts]. Choices and routing weights are [batch, seq, top_k].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from pipesim.ops.activations import Sigmoid
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, streaming
from pipesim.ops.losses import Loss
from pipesim.ops.matmul import Linear
from pipesim.ops.tensors import Array, Spec

_TINY = 1e-20
"""Keeps a sum of sigmoid scores from being zero."""


class Routing(NamedTuple):
    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """Whether the chosen experts' scores are divided by their sum. For a softmax, that is the same
    as a softmax over the chosen logits."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """The experts are in runs of equal size, and a token chooses only within this many."""
    group_score_terms: int = 1
    """A group's score is the sum of this many of its best experts'."""

    def scores(self, logits: Array) -> Array:
        if self.score == "sigmoid":
            return Sigmoid().evaluate(logits)[0]
        exps: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return _normalized(exps)

    def logits_gradient(self, gradient: Array, scores: Array) -> Array:
        """From that of the scores."""
        if self.score == "sigmoid":
            result: Array = gradient * scores * (1 - scores)
        else:
            result = scores * (gradient - _dot(gradient, scores))
        return result


def _dot(a: Array, b: Array) -> Array:
    result: Array = (a * b).sum(axis=-1, keepdims=True)
    return result


def _normalized(x: Array) -> Array:
    result: Array = x / (x.sum(axis=-1, keepdims=True) + _TINY)
    return result


def _through_normalizing(gradient: Array, x: Array) -> Array:
    total = x.sum(axis=-1, keepdims=True) + _TINY
    result: Array = (gradient - _dot(gradient, x / total)) / total
    return result


class RouterLinear(Linear):
    """Gives the logits. Frameworks run it alone, even where other matmuls read the same input."""

    @property
    def kind(self) -> type[Op]:
        return Linear


@dataclass(frozen=True)
class TopK(Op):
    """The experts of each token. Operands: the logits and, optionally, a bias on the scores."""

    routing: Routing

    def output(self, *operands: Spec) -> Spec:
        return Spec((*operands[0].shape[:-1], self.routing.top_k), "int64")

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        logits, *bias = operands
        routing, ranking = self.routing, logits  # which rank as their scores do, and never saturate
        if bias or routing.group_score_terms > 1:
            ranking = sum(bias, routing.scores(logits))
        rounding = np.sqrt(np.finfo(logits.dtype).eps) * abs(ranking).max(axis=-1)
        margin: Array | float = np.inf
        if routing.top_groups < routing.groups:
            ranking, margin = self._within_best_groups(ranking)
        choice, own_margin = _largest(ranking, routing.top_k)
        if context.close_calls is not None:
            for token in zip(*np.nonzero(np.minimum(margin, own_margin) <= rounding), strict=True):
                choice[token] = _settled(context.close_calls, logits[token], choice[token])
        return choice, None

    def _within_best_groups(self, ranking: Array) -> tuple[Array, Array]:
        routing = self.routing
        size = ranking.shape[-1] // routing.groups
        grouped = np.sort(ranking.reshape(*ranking.shape[:-1], routing.groups, size))
        scores = grouped[..., -routing.group_score_terms :].sum(axis=-1)
        best, margin = _largest(scores, routing.top_groups)
        is_open = np.zeros(scores.shape, bool)
        np.put_along_axis(is_open, best, True, -1)
        return np.where(is_open.repeat(size, -1), ranking, -np.inf), margin

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [None] * len(wanted)

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        selections = 1 + 2 * (self.routing.top_groups < self.routing.groups)
        return [streaming("reduction", 0, operands[0], output)] * selections

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return []


def _largest(values: Array, count: int) -> tuple[Array, Array]:
    """Where they are along the last axis, and by how much the least of them beats the rest."""
    order = np.argsort(-values, kind="stable")
    if count == values.shape[-1]:
        return order, np.full(values.shape[:-1], np.inf)
    edge = np.take_along_axis(values, order[..., count - 1 : count + 1], -1)
    return order[..., :count], edge[..., 0] - edge[..., 1]


def _settled(close_calls: list[tuple[Array, Array]], logits: Array, choice: Array) -> Array:
    """The choice that was first made for these logits, give or take their rounding."""
    limit = np.sqrt(np.finfo(logits.dtype).eps) * abs(logits).max()
    for known, first_choice in close_calls:
        if abs(known - logits).max() <= limit:
            return first_choice
    close_calls.append((logits, choice))
    return choice


@dataclass(frozen=True)
class RoutingWeights(Op):
    """How much each chosen expert counts. Operands: the logits and the choice."""

    routing: Routing

    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(*operands[1].shape)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        logits, choice = operands
        scores = self.routing.scores(logits)
        chosen = np.take_along_axis(scores, choice, -1)
        weights = _normalized(chosen) if self.routing.renormalize else chosen
        return weights * self.routing.scale, (scores, choice, chosen)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        scores, choice, chosen = saved
        gradient = gradient * self.routing.scale
        if self.routing.renormalize:
            gradient = _through_normalizing(gradient, chosen)
        of_scores = np.zeros_like(scores)
        np.put_along_axis(of_scores, choice, gradient, -1)
        return [self.routing.logits_gradient(of_scores, scores), None]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("softmax", 4 * operands[0].elements, *operands, output)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return self.kernels(operands, output)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0, 1))


@dataclass(frozen=True)
class ExpertLoad(Op):
    """Operands: the logits and the choice. Gives [batch, 2, experts].

    For each sample, that is how many tokens chose each expert, and the sum of their probabilities
    for it. Both add up over layers, and over the parts of a sequence.
    """

    routing: Routing

    def output(self, *operands: Spec) -> Spec:
        batch, _, experts = operands[0].shape
        return Spec((batch, 2, experts), "fp32")

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        logits, choice = operands
        scores, is_chosen = self.routing.scores(logits), np.zeros_like(logits)
        np.put_along_axis(is_chosen, choice, 1, -1)
        return np.stack([is_chosen.sum(axis=1), _normalized(scores).sum(axis=1)], 1), scores

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        of_scores = _through_normalizing(gradient[:, 1:], saved)
        return [self.routing.logits_gradient(of_scores, saved), None]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return self.kernels(operands, output)


@dataclass(frozen=True)
class BalancingLoss(Loss):
    """The Switch Transformer's (Fedus et al., 2021, equation 4), over the tokens of all layers.

    Operands: the summed `ExpertLoad` of one micro-batch, and its tokens. Each sample adds its
    micro-batch's loss, so the step's is a mean over micro-batches that weighs each by its size.
    """

    weight: float
    top_k: int
    micro_batch_starts: tuple[int, ...] = (0,)
    """For a caller that has the samples of several micro-batches at once."""

    def output(self, *operands: Spec) -> Spec:
        return Spec((), "fp32")

    def count(self, target: Array) -> int:
        return len(target)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        load, starts = operands[0], self.micro_batch_starts
        samples = np.diff([*starts, len(load)])
        choices = np.add.reduceat(load[:, 0], starts)
        tokens = choices.sum(axis=-1, keepdims=True) / self.top_k
        # The loss is linear in the probabilities, and the counts have no gradient.
        slopes = np.zeros_like(load)
        factors = self.weight * load.shape[-1] * samples[:, None] * choices / tokens**2
        slopes[:, 1] = factors.repeat(samples, 0)
        return np.sum(slopes * load), slopes

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [gradient * saved, None]

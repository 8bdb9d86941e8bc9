"""Routers and experts: their gradients, and values that can be worked out by hand."""

import numpy as np
import pytest
from gradient_check import check_gradients

from pipesim.ops.base import Context
from pipesim.ops.experts import ClampedPlusOne, ClampedSilu, GroupedLinear, Permute, Unpermute
from pipesim.ops.routing import BalancingLoss, ExpertLoad, Routing, RoutingWeights, TopK

CHOICE = np.array([[[0, 3], [1, 0], [3, 1]], [[3, 0], [0, 1], [1, 3]]])
"""The third expert gets no token."""
COUNTS = np.bincount(CHOICE.ravel())
X, LOGITS, ROWS = (2, 3, 5), (2, 3, 4), (12, 5)
ROUTINGS = [
    Routing(2, score, renormalize, 2.5)
    for score in ("softmax", "sigmoid")
    for renormalize in (False, True)
]
CASES = [
    *((op(each), [LOGITS, CHOICE]) for op in (RoutingWeights, ExpertLoad) for each in ROUTINGS),
    (Permute(), [X, CHOICE]),
    (Permute(), [X, CHOICE, CHOICE.shape]),
    (Unpermute(), [ROWS, CHOICE]),
    (Unpermute(), [ROWS, CHOICE, CHOICE.shape]),
    (GroupedLinear(), [ROWS, (4, 3, 5), COUNTS, (4, 3)]),
    (ClampedSilu(0.5, 1.7), [X]),
    (ClampedPlusOne(0.5), [X]),
]


@pytest.mark.parametrize(("op", "operands"), CASES, ids=lambda each: getattr(each, "name", ""))
def test_gradients_match_finite_differences(op, operands):
    check_gradients(op, *operands)


def chosen(routing, *operands, **context):
    return sorted(TopK(routing).forward(Context(**context), *map(np.array, operands))[0].ravel())


def test_groups_and_the_bias_steer_the_choice():
    logits = [[3.0, -3, 2, 1]]
    assert chosen(Routing(2), logits) == [0, 2]
    assert chosen(Routing(2, groups=2), logits) == [0, 1]
    assert chosen(Routing(2, "sigmoid", groups=2, group_score_terms=2), logits) == [2, 3]
    assert chosen(Routing(2, "sigmoid"), logits, [0, 1.0, 0, 0]) == [0, 1]


def test_only_a_choice_within_rounding_follows_the_earlier_run():
    first, rounded, other = (np.float32([[1, 1 + gap, 0]]) for gap in (-2e-7, 2e-7, 1e-2))
    assert chosen(Routing(1), rounded) == [1]
    shared = []
    found = [chosen(Routing(1), each, close_calls=shared) for each in (first, rounded, other)]
    assert found == [[0], [0], [1]]


def test_the_balancing_loss_is_each_micro_batchs_own():
    lopsided = np.array([[[4.0, 0], [4, 0]], [[0, 4], [0, 4]]])
    together, apart = (BalancingLoss(1.0, 1, starts) for starts in ((0,), (0, 1)))
    assert together.forward(Context(), lopsided)[0] / 2 == 1
    assert apart.forward(Context(), lopsided)[0] / 2 == 2

"""Every differentiable operator against finite differences."""

import numpy as np
import pytest
from gradient_check import check_gradients

from pipesim.ops.activations import ACTIVATIONS, Dropout, Silu
from pipesim.ops.attention import Attention
from pipesim.ops.combining import Add, Concatenate, Multiply
from pipesim.ops.embeddings import Embedding, Positions
from pipesim.ops.losses import IGNORED_TARGET, CrossEntropy, SquaredError
from pipesim.ops.matmul import Linear, Matmul
from pipesim.ops.norms import LayerNorm, RmsNorm
from pipesim.ops.rotary import Rope, Rotary, TemperatureTuning

X = (2, 3, 8)
MASK = np.array([[[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]], bool)
CASES = [
    *((op, [X]) for op in ACTIVATIONS.values()),
    (Dropout(0.3), [X]),
    (Linear(), [X, (5, 8), (5,)]),
    (Linear(), [(2, 8), (5, 8)]),
    (Matmul(), [X, (8, 5)]),
    (Matmul(transpose=True), [X, (5, 8)]),
    (Matmul(transpose=True), [X, (2, 5, 8)]),
    (LayerNorm(), [X, (8,), (8,)]),
    (RmsNorm(), [X, (8,)]),
    (Attention(2, 2), [X, X, X]),
    (Attention(4, 2, causal=False), [X, (2, 3, 4), (2, 3, 4)]),
    (Attention(2, 1, dropout=0.3), [(2, 3, 16)]),
    (Attention(4, 2), [X, (2, 3, 4), (2, 3, 10)]),
    (Attention(2, 1, cache_position=2), [X, (2, 5, 4), (2, 5, 3)]),
    (Attention(2, 2, causal=False, dropout=0.3), [X, (2, 4, 8), (2, 4, 6), MASK]),
    (Rotary(2, cache_position=3), [X]),
    (Positions(cache_position=2), [X, (5, 8)]),
    (Rotary(2), [X]),
    (Rotary(1, Rope(width=4, start=3, interleaved=True)), [X]),
    (TemperatureTuning(2, 0.5), [X]),
    (Attention(2, 1, window=2, scale=0.3), [X, (2, 3, 4), (2, 3, 4)]),
    (Attention(4, 2, chunk=2, has_sinks=True), [X, (2, 3, 4), (2, 3, 4), (4,)]),
    (Positions(), [X, (5, 8)]),
    (Embedding(), [np.array([[1, 4, 1], [0, 4, 4]]), (6, 8)]),
    (Add(), [X, X, (8,)]),
    (Multiply(), [(2, 1, 8), X]),
    (Concatenate(), [X, (2, 3, 2)]),
    (CrossEntropy(), [X, np.array([[1, IGNORED_TARGET, 7], [0, 4, 4]])]),
    (SquaredError(), [X, X]),
]


@pytest.mark.parametrize(("op", "operands"), CASES, ids=lambda each: getattr(each, "name", ""))
def test_gradients_match_finite_differences(op, operands):
    check_gradients(op, *operands)


def test_the_check_notices_a_slightly_wrong_gradient():
    class Wrong(Silu):
        def slope(self, x, term):
            return 1.001 * super().slope(x, term)

    with pytest.raises(AssertionError):
        check_gradients(Wrong(), X)

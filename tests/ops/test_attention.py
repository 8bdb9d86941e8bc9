"""Attention with a mask, a cache position, and values of another width than the keys."""

import numpy as np
import pytest

from pipesim.ops.attention import Attention
from pipesim.ops.base import Context, ShapeError
from pipesim.ops.embeddings import Positions
from pipesim.ops.rotary import Rotary
from pipesim.ops.tensors import Spec


def drawn(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape) for shape in shapes]


def result(op, *operands):
    return op.forward(Context(), *operands)[0]


def test_tokens_after_a_cache_get_what_they_get_in_the_whole_sequence():
    q, k, v, table = drawn((2, 7, 16), (2, 7, 8), (2, 7, 6), (9, 16))
    late = result(Attention(4, 2, cache_position=5), q[:, 5:], k, v)
    assert np.allclose(late, result(Attention(4, 2), q, k, v)[:, 5:])
    assert np.allclose(result(Rotary(4, cache_position=5), q[:, 5:]), result(Rotary(4), q)[:, 5:])
    placed = result(Positions(cache_position=5), q[:, 5:], table)
    assert np.allclose(placed, result(Positions(), q, table)[:, 5:])


def test_chunks_of_a_sequence_take_the_flops_of_the_whole():
    def flops(start, end):
        op = Attention(4, 2, cache_position=start)
        shapes = (2, end - start, 16), (2, end, 8), (2, end, 6)
        operands = [Spec(shape, "bf16") for shape in shapes]
        return op.kernels(operands, op.output(*operands))[0].flops

    assert flops(0, 5) + flops(5, 8) == flops(0, 8) == 2 * (2 * 4 * 8 * 8 / 2) * (4 + 3)


@pytest.mark.parametrize(
    ("op", "keys", "mask"),
    [
        (Attention(2, 2), 5, []),
        (Attention(2, 2, cache_position=1), 5, []),
        (Attention(2, 2), 3, [Spec((2, 3, 4), "bool")]),
        (Attention(2, 2), 3, [Spec((2, 3, 3), "fp32")]),
    ],
)
def test_keys_and_masks_that_do_not_suit_the_queries_are_refused(op, keys, mask):
    with pytest.raises(ShapeError):
        op.output(Spec((2, 3, 8), "fp32"), *[Spec((2, keys, 8), "fp32")] * 2, *mask)


@pytest.mark.torch
@pytest.mark.parametrize("causal", [False, True])
def test_values_and_gradients_are_pytorchs(causal):
    import torch

    *operands, upstream = drawn((2, 3, 4 * 5), (2, 7, 2 * 5), (2, 7, 2 * 3), (2, 3, 4 * 3))
    mask = np.random.default_rng(1).random((2, 3, 7)) < 0.6
    mask[0, 1] = False
    op = Attention(4, 2, causal, cache_position=4)
    ours, saved = op.forward(Context(), *operands, mask)
    gradients = op.backward(upstream, saved, [True, True, True, False])

    leaves = [torch.tensor(each, requires_grad=True) for each in operands]
    by_head = [
        x.unflatten(2, (n, -1)).transpose(1, 2) for x, n in zip(leaves, (4, 2, 2), strict=True)
    ]
    allowed = torch.tensor(mask).tril(4 if causal else 7)[:, None]
    theirs = torch.nn.functional.scaled_dot_product_attention(*by_head, allowed, enable_gqa=True)
    theirs = theirs.transpose(1, 2).flatten(2)
    theirs.backward(torch.tensor(upstream))
    assert np.allclose(ours, theirs.detach(), rtol=1e-10, atol=1e-12)
    for found, leaf in zip(gradients, leaves, strict=False):
        assert np.allclose(found, leaf.grad, rtol=1e-10, atol=1e-12)

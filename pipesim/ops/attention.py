"""Scaled dot-product attention with grouped heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import (
    Context,
    Gradients,
    Kernel,
    Op,
    Saved,
    Split,
    Wanted,
    require,
    streaming,
)
from pipesim.ops.tensors import Array, Spec


class AttentionShape(NamedTuple):
    batch: int
    queries: int
    keys: int
    qk_width: int
    """Of one head's queries and keys."""
    value_width: int


@dataclass(frozen=True)
class Attention(Op):
    """Operands: queries, keys and values as [batch, seq, width], or one tensor with all three.

    A mask may follow the three: bool [batch or 1, queries, keys], true where a query may attend.
    As in PyTorch, a query that may attend to nothing gives zeros.
    With `has_sinks`, the fourth operand is instead a logit for each head, which joins the softmax.
    """

    heads: int
    kv_heads: int
    causal: bool = True
    dropout: float = 0.0
    cache_position: int = 0
    """How many keys precede the first query's own, as those of a KV cache do."""
    splits: tuple[Split, ...] = ()
    """Where a rank has only a part of the [batch, heads, queries, keys] probabilities."""
    window: int = 0
    """Unless 0, a causal query sees only this many keys, its own included."""
    chunk: int = 0
    """Unless 0, the sample is cut into runs of this length, and a query sees only its own."""
    scale: float | None = None
    """Of the scores. By default, 1 / sqrt(head width)."""
    has_sinks: bool = False

    @property
    def is_random(self) -> bool:
        return self.dropout > 0

    def sees(self, queries: Array, keys: Array) -> Array:
        """For causal attention at these positions: bool [queries, keys]."""
        distance = queries[:, None] - keys
        seen: Array = distance >= 0
        if self.window:
            seen &= distance < self.window
        if self.chunk:
            seen &= queries[:, None] // self.chunk == keys // self.chunk
        return seen

    def causal_scores(self, seq: int) -> float:
        """How many scores one head computes for a sample's first tokens: the area of `sees`."""

        def band(length: int) -> float:
            reach = min(self.window or length, length)
            return reach * (length - reach / 2)

        whole_chunks, rest = divmod(seq, self.chunk or seq + 1)
        return whole_chunks * band(self.chunk) + band(rest)

    def scale_for(self, head_width: int) -> float:
        return self.scale or head_width**-0.5

    def shape(self, operands: Sequence[Spec]) -> AttentionShape:
        batch, queries, width = operands[0].shape
        if len(operands) == 1:
            head_width = width // (self.heads + 2 * self.kv_heads)
            return AttentionShape(batch, queries, queries, head_width, head_width)
        _, keys, values_width = operands[2].shape
        widths = width // self.heads, values_width // self.kv_heads
        return AttentionShape(batch, queries, keys, *widths)

    def output(self, *operands: Spec) -> Spec:
        qkv, listed = operands[:3], ", ".join(map(str, operands))
        needs = f"it needs [seq, width] values of one length for each sample, but has {listed}"
        require(all(each.is_float and len(each.shape) == 3 for each in qkv), needs)
        batch, queries, keys, qk_width, value_width = self.shape(operands)
        require(all(each.shape[:2] == (batch, keys) for each in qkv[1:]), needs)
        require(not self.has_sinks or len(operands) == 4, "its sinks must follow q, k and v")
        require(not self.causal or keys == self.cache_position + queries, needs)
        widths = [self.heads * qk_width, self.kv_heads * qk_width, self.kv_heads * value_width]
        require(
            self.heads % self.kv_heads == 0
            and [each.shape[2] for each in qkv] in (widths, [sum(widths)]),
            f"{listed} cannot be cut into {self.heads} heads and {self.kv_heads} kv_heads",
        )
        for mask in operands[3 + self.has_sinks :]:
            require(
                mask.dtype == "bool" and mask.shape in ((batch, queries, keys), (1, queries, keys)),
                f"its mask is {mask}, but must be bool{[batch, queries, keys]}",
            )
        return operands[0].reshaped(batch, queries, self.heads * value_width)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        q, k, v = map(self._by_head, self.unpacked(operands), (self.heads, *[self.kv_heads] * 2))
        q = q * self.scale_for(q.shape[-1])
        scores = q @ k.mT
        if self.causal:
            scores += _causal_bias(self, *scores.shape[-2:], scores.dtype)
        sink_probs = None
        if self.has_sinks:
            probs, sink_probs = _softmax_with_sinks(scores, operands[-1])
        else:
            probs = _masked_softmax(scores, operands[3]) if len(operands) > 3 else _softmax(scores)
        keep = None
        if context.training and self.dropout:
            by_head = (len(probs), self.heads, *probs.shape[-2:])
            keep = context.keep_mask(by_head, self.dropout, self.splits).reshape(probs.shape)
        return _merge_heads(self._dropped(probs, keep) @ v), (q, k, v, probs, keep, sink_probs)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        q, k, v, probs, keep, sink_probs = saved
        gradient = self._by_head(gradient, self.heads)
        of_v = self._dropped(probs, keep).mT @ gradient
        of_scores = self._dropped(gradient @ v.mT, keep)
        expected = np.vecdot(of_scores, probs)
        of_scores -= expected[..., None]
        of_scores *= probs
        of_q = of_scores @ k * self.scale_for(q.shape[-1])
        of_k = of_scores.mT @ q
        if self.heads > self.kv_heads:
            of_k, of_v = of_k.sum(axis=2, keepdims=True), of_v.sum(axis=2, keepdims=True)
        parts = [_merge_heads(each) for each in (of_q, of_k, of_v)]
        if len(wanted) == 1:
            return [np.concatenate(parts, axis=-1)]
        if self.has_sinks:
            parts.append(-np.vecdot(expected, sink_probs).sum(axis=0).ravel())
        return [parts[index] if is_wanted else None for index, is_wanted in enumerate(wanted)]

    def unpacked(self, operands: Sequence[Array]) -> Sequence[Array]:
        """The queries, the keys and the values."""
        if len(operands) > 1:
            return operands[:3]
        (packed,) = operands
        head_width = packed.shape[-1] // (self.heads + 2 * self.kv_heads)
        keys, values = self.heads * head_width, (self.heads + self.kv_heads) * head_width
        return packed[..., :keys], packed[..., keys:values], packed[..., values:]

    def _by_head(self, x: Array, heads: int) -> Array:
        """As [batch, kv_heads, group, seq, head width], so that keys broadcast over their group."""
        grouped = x.reshape(*x.shape[:2], self.kv_heads, heads // self.kv_heads, -1)
        return grouped.transpose(0, 2, 3, 1, 4)

    def _dropped(self, probs: Array, keep: Array | None) -> Array:
        return probs if keep is None else probs * keep / (1 - self.dropout)

    def _kernel(self, kind: str, repeats: int, operands: Sequence[Spec], output: Spec) -> Kernel:
        """Forward has one matmul for the scores and one for the values. Backward has two each."""
        batch, queries, keys, qk_width, value_width = self.shape(operands)
        scores: float = queries * keys
        if self.causal:
            scores = self.causal_scores(keys) - self.causal_scores(keys - queries)
        flops = repeats * 2.0 * batch * self.heads * scores * (qk_width + value_width)
        moved_bytes = repeats * sum(each.size_bytes for each in (*operands, output))
        # Edges take the share that they do in full attention on a sample of this length. Past its
        # first queries, a window has a second edge.
        length = min(queries, self.chunk or queries)
        if 0 < self.window < length:
            length = min(length, self.window * length // (length - self.window))
        shape = (
            batch * queries // max(length, 1),
            self.heads,
            length,
            (qk_width + value_width) // 2,
        )
        return Kernel(kind, flops, moved_bytes, output.dtype, shape)

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [self._kernel("attention", 1, operands, output)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        if self.has_sinks and not any(wanted[:3]):  # their gradient is a by-product
            return [streaming("reduction", output.rows * self.heads, operands[-1])]
        return [self._kernel("attention_backward", 2, operands, output)]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        log_sums_bytes = output.rows * self.heads * ITEM_BYTES["fp32"]
        return Saved(tuple(range(len(operands))), output=True, extra_bytes=log_sums_bytes)


@lru_cache(maxsize=4)
def _causal_bias(op: Attention, queries: int, keys: int, dtype: np.dtype[Any]) -> Array:
    """The last query is at the last key."""
    seen = op.sees(np.arange(keys - queries, keys), np.arange(keys))
    bias: Array = np.where(seen, dtype.type(0), dtype.type(-np.inf))
    return bias


def _softmax_with_sinks(scores: Array, sinks: Array) -> tuple[Array, Array]:
    """The probabilities of the keys, and that of each query's sink."""
    column = np.broadcast_to(sinks.reshape(*scores.shape[1:3], 1, 1), (*scores.shape[:-1], 1))
    probs = _softmax(np.concatenate([scores, column], axis=-1))
    return probs[..., :-1], probs[..., -1]


def _softmax(scores: Array) -> Array:
    """In place."""
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def _masked_softmax(scores: Array, mask: Array) -> Array:
    scores = np.where(mask[:, None, None], scores, -np.inf)
    sees_nothing = np.isneginf(scores).all(axis=-1, keepdims=True)
    return np.where(sees_nothing, 0, _softmax(np.where(sees_nothing, 0, scores)))


def _merge_heads(x: Array) -> Array:
    """From [batch, kv_heads, group, seq, head width] back to [batch, seq, width]."""
    return x.transpose(0, 3, 1, 2, 4).reshape(x.shape[0], x.shape[3], -1)

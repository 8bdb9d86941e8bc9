"""Which part of the model each of an optimizer's tensors stands for.

The optimizer's gradients are the final ones: reduced, unscaled and clipped. But it may hold fp32
copies of the model's weights, or flat partitions that cut through them.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from .tensors import flat, local

_PROBED_VALUES = 64


class Span(NamedTuple):
    """`count` values of a weight from `start`, which the optimizer's tensor has from `offset`."""

    weight: torch.Tensor
    start: int
    count: int  # type: ignore[assignment]
    offset: int


Layout = list[tuple[torch.Tensor, int]]
"""Weights, and where each begins in one flat buffer."""


def spans_of(
    tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], rank: int
) -> list[list[Span]]:
    """The parts of weights that each of the optimizer's tensors holds, which may be none."""
    known = {id(weight) for weight in weights}
    if all(id(tensor) in known for tensor in tensors):
        return [[whole_span(tensor)] for tensor in tensors]
    stated: defaultdict[int, list[Span]] = defaultdict(list)
    for owner, span in _stated_by_frameworks(tensors, weights):
        stated[id(owner)].append(span)
    unclaimed = {id(weight): weight for weight in weights if weight.requires_grad}
    found = []
    for tensor in tensors:
        spans = [whole_span(tensor)] if id(tensor) in known else stated[id(tensor)]
        spans = spans or _by_value(tensor, list(unclaimed.values()), rank)
        for span in spans:
            unclaimed.pop(id(span.weight), None)
        found.append(spans)
    return found


def whole_span(weight: torch.Tensor) -> Span:
    return Span(weight, 0, local(weight).numel(), 0)


def _storage(tensor: torch.Tensor) -> int:
    address: int = local(tensor).untyped_storage().data_ptr()
    return address


def _stated_by_frameworks(
    tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, Span]]:
    """The spans in Megatron's and DeepSpeed's own tables.

    Values alone cannot place a shard of a constant weight, such as a norm's.
    """
    by_storage = defaultdict(list)
    for tensor in tensors:
        by_storage[_storage(tensor)].append(tensor)
    megatron = caller_with("_get_model_param_range_map")
    zero_3 = caller_with("set_grad_positions")
    for weight in weights:
        if place := zero_3 and zero_3.grad_position.get(zero_3.get_param_id(weight)):
            group, offset, _ = place
            if count := local(weight).numel():
                yield zero_3.fp32_partitioned_groups_flat[group], Span(weight, 0, count, offset)
            continue
        if (main := getattr(weight, "main_param", None)) is not None:  # Megatron in 16 bits
            if main.numel() == weight.numel():
                yield main, whole_span(weight)
            elif megatron and weight in megatron.model_param_gbuf_map:
                start = megatron._get_model_param_range_map(weight)["param"].start
                yield main, Span(weight, start, main.numel(), 0)
            continue
        mapping = getattr(weight, "_hp_mapping", None)  # DeepSpeed under ZeRO, or in bf16
        part = mapping.get_hp_fragment() if mapping else local(weight)
        first = mapping.lp_fragment_address.start if mapping else 0
        for tensor in by_storage[_storage(part)]:
            if tensor is not weight:
                begin = part.storage_offset() - local(tensor).storage_offset()
                for span in _overlaps([(weight, begin - first)], 0, local(tensor).numel()):
                    yield tensor, span


def caller_with(attribute: str) -> Any:
    """The innermost object with that attribute whose method is being run."""
    frame = inspect.currentframe()
    while frame and not hasattr(type(frame.f_locals.get("self")), attribute):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _overlaps(layout: Layout, begin: int, size: int) -> list[Span]:
    spans = []
    for weight, at in layout:
        low, high = max(at, begin), min(at + local(weight).numel(), begin + size)
        if low < high:
            spans.append(Span(weight, low - at, high - low, low - begin))
    return spans


def _by_value(tensor: torch.Tensor, weights: list[torch.Tensor], rank: int) -> list[Span]:
    """Finds the tensor as a copy of one weight, or as an equal part of one or of a flat buffer."""
    values = flat(tensor)
    size = len(values)
    for layout in _layouts(weights, size) if size else ():
        total = max(at + local(weight).numel() for weight, at in layout)
        begins = list(range(0, total, size))
        own_first = begins[rank % len(begins) :] if begins else []
        for begin in own_first + begins:
            spans = _overlaps(layout, begin, size)
            is_filled = sum(span.count for span in spans) > size / 2
            if is_filled and all(_has_values(span, values) for span in spans):
                return spans
    return []


def _layouts(weights: list[torch.Tensor], size: int) -> Iterator[Layout]:
    yield from ([(weight, 0)] for weight in weights if local(weight).numel() == size)
    shared: defaultdict[int, Layout] = defaultdict(list)
    for weight in weights:
        shared[_storage(weight)].append((weight, local(weight).storage_offset()))
    yield from shared.values()
    if weights:
        begins = accumulate((local(weight).numel() for weight in weights), initial=0)
        yield [(weight, next(begins)) for weight in weights]


def _has_values(span: Span, values: torch.Tensor) -> bool:
    step = 1 + span.count // _PROBED_VALUES
    own = flat(span.weight)[span.start : span.start + span.count : step]
    return bool(torch.equal(own, values[span.offset : span.offset + span.count : step].to(own)))

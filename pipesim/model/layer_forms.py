"""How each operator of `model.layers` is written, and the body that it becomes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.model.building import BodyBuilder
from pipesim.model.graph import Weight
from pipesim.model.initializers import Initializer, normal, ones, zeros
from pipesim.model.sparse.weights import csr_weight, row_sparse_weight
from pipesim.ops.activations import ACTIVATIONS, Dropout
from pipesim.ops.attention import Attention
from pipesim.ops.base import Op
from pipesim.ops.batch_norm import BatchNorm
from pipesim.ops.combining import Add, Concatenate, Multiply
from pipesim.ops.embeddings import Embedding, Positions
from pipesim.ops.lookups import DotInteraction, EmbeddingBag
from pipesim.ops.matmul import Linear, Matmul
from pipesim.ops.norms import LayerNorm, RmsNorm
from pipesim.ops.rotary import Rope, Rotary
from pipesim.ops.sparse import (
    CsrTimesDense,
    CsrTimesRowSparse,
    DenseTimesCsr,
    ToCsr,
    ToDense,
    ToRowSparse,
)
from pipesim.ops.tensors import Spec
from pipesim.scenario import layers as written


@dataclass
class Draft:
    """A layer being built: what the user wrote, and what is known by the time it is reached."""

    entry: written.LayerEntry
    key: str
    inputs: list[Spec]
    tied_shape: tuple[int, ...] | None
    dropout: float | None
    body: BodyBuilder

    @property
    def operands(self) -> list[str]:
        return [f"input{index}" for index in range(len(self.inputs))]

    @property
    def width(self) -> int:
        return self.inputs[0].shape[-1]

    def size(self, name: str, tied_axis: int) -> int:
        """A size that the user states, or that a tied weight has fixed already."""
        if stated := getattr(self.entry, name):
            return int(stated)
        if self.tied_shape and tied_axis < len(self.tied_shape):
            return self.tied_shape[tied_axis]
        raise ScenarioError(f"{self.entry.op} layer {self.entry.name!r} needs `{name}`.", self.key)

    def weight(self, *shape: int, initialize: Initializer = normal) -> str:
        return self.body.weight("weight", *shape, initialize=initialize)

    def bias(self, width: int) -> list[str]:
        """Zero at first. Narrow layers damp their input, and a random bias would soon drown it."""
        if self.entry.bias is False:
            return []
        return [self.body.weight("bias", width, initialize=zeros)]

    def apply(self, op: Op, *weights: str) -> None:
        self.body.add(op.name, op, *self.operands, *weights)


def _embedding(draft: Draft) -> None:
    op = Embedding(bool(draft.entry.sparse_gradient))
    draft.apply(op, draft.weight(draft.size("vocab", 0), draft.size("width", 1)))


def _embedding_bag(draft: Draft) -> None:
    draft.apply(
        EmbeddingBag(), draft.weight(draft.entry.vocab or draft.width, draft.size("width", 1))
    )


def _linear(draft: Draft) -> None:
    width = draft.size("width", 0)
    op = CsrTimesDense(transpose=True) if draft.inputs[0].is_csr else Linear()
    draft.apply(op, draft.weight(width, draft.width), *draft.bias(width))


def _matmul(draft: Draft) -> None:
    transpose = bool(draft.entry.transpose)
    op = CsrTimesDense(transpose) if draft.inputs[0].is_csr else Matmul(transpose)
    if draft.entry.density or draft.entry.storage not in (None, "dense"):
        _matmul_by_sparse_weight(draft)
    elif len(draft.inputs) == 1:
        shape = (draft.width, draft.size("width", 0 if transpose else 1))
        draft.apply(op, draft.weight(*(shape[::-1] if transpose else shape)))
    elif len(draft.inputs[1].shape) < 3 or draft.entry.weight or draft.entry.width:
        raise ScenarioError(
            "a matmul takes two inputs with a matrix for each sample, or one input and a "
            "`weight` or `width`.",
            draft.key,
        )
    else:
        draft.apply(op)


def _matmul_by_sparse_weight(draft: Draft) -> None:
    entry = draft.entry
    storage = "row_sparse" if draft.inputs[0].is_csr else "csr"
    if entry.storage != storage or not (entry.density and entry.width):
        message = f"a sparse weight for the input {draft.inputs[0]} needs `storage: {storage}`,"
        raise ScenarioError(f"{message} a `density` and a `width`.", draft.key)
    if entry.transpose or len(draft.inputs) > 1:
        raise ScenarioError("a sparse weight takes one input and no `transpose`.", draft.key)
    sizes = (draft.width, entry.width, entry.density)
    if storage == "csr":
        draft.apply(DenseTimesCsr(entry.width), *csr_weight(draft.body, *sizes))
    else:
        draft.apply(CsrTimesRowSparse(), *row_sparse_weight(draft.body, *sizes))


def _layer_norm(draft: Draft) -> None:
    scale = draft.weight(draft.width, initialize=ones)
    draft.apply(LayerNorm(draft.entry.epsilon or 1e-5), scale, *draft.bias(draft.width))


def _rms_norm(draft: Draft) -> None:
    draft.apply(RmsNorm(draft.entry.epsilon or 1e-5), draft.weight(draft.width, initialize=ones))


def _batch_norm(draft: Draft) -> None:
    """Channels are on the last axis, where the other layers have their width."""
    spec = Spec((draft.width,), draft.body.dtype)
    learned = [draft.weight(draft.width, initialize=ones), *draft.bias(draft.width)]
    starts = {"running_mean": zeros, "running_var": ones}
    running = [
        draft.body.declare(name, Weight(spec, start, trainable=False, parameters=0))
        for name, start in starts.items()
    ]
    draft.apply(BatchNorm(draft.entry.epsilon or 1e-5, axis=-1), *learned, *running)


def _attention(draft: Draft) -> None:
    heads = draft.entry.heads or 1
    op = Attention(heads, draft.entry.kv_heads or heads, draft.entry.causal is not False)
    draft.body.add(op.name, op, *(draft.operands * 3)[:3])  # one input attends to itself


def _rotary(draft: Draft) -> None:
    draft.apply(Rotary(draft.entry.heads or 1, Rope(draft.entry.theta or Rope().theta)))


def _positions(draft: Draft) -> None:
    draft.apply(Positions(), draft.weight(draft.inputs[0].shape[-2], draft.width))


def _dropout(draft: Draft) -> None:
    rate = draft.entry.rate if draft.dropout is None else draft.dropout
    if rate is None:
        raise ScenarioError("a dropout layer needs a `rate`, or `model.dropout`.", draft.key)
    draft.apply(Dropout(rate))


def _cast(op: type[ToCsr | ToRowSparse]) -> Callable[[Draft], None]:
    return lambda draft: draft.apply(op(draft.entry.density or 1.0))


def _plain(op: Op) -> Callable[[Draft], None]:
    return lambda draft: draft.apply(op)


class Form(NamedTuple):
    """How an operator is written: what builds it, its keys and how many inputs it takes."""

    build: Callable[[Draft], None]
    keys: tuple[str, ...] = ()
    input_counts: range = range(1, 2)
    takes_csr: bool = False


_SEVERAL = range(2, 1000)

FORMS: dict[str, Form] = {
    "embedding": Form(_embedding, ("weight", "vocab", "width", "sparse_gradient")),
    "embedding_bag": Form(_embedding_bag, ("weight", "vocab", "width"), takes_csr=True),
    "linear": Form(_linear, ("weight", "width", "bias"), takes_csr=True),
    "matmul": Form(
        _matmul, ("weight", "width", "transpose", "storage", "density"), range(1, 3), takes_csr=True
    ),
    "layer_norm": Form(_layer_norm, ("weight", "bias", "epsilon")),
    "rms_norm": Form(_rms_norm, ("weight", "epsilon")),
    "batch_norm": Form(_batch_norm, ("weight", "epsilon")),
    "attention": Form(_attention, ("heads", "kv_heads", "causal"), range(1, 4, 2)),
    "rotary": Form(_rotary, ("heads", "theta")),
    "positions": Form(_positions, ("weight",)),
    "dropout": Form(_dropout, ("rate",)),
    "add": Form(_plain(Add()), (), _SEVERAL),
    "multiply": Form(_plain(Multiply()), (), range(2, 3)),
    "concatenate": Form(_plain(Concatenate()), (), _SEVERAL),
    "dot_interaction": Form(_plain(DotInteraction()), (), _SEVERAL),
    "to_csr": Form(_cast(ToCsr), ("density",), takes_csr=True),
    "to_row_sparse": Form(_cast(ToRowSparse), ("density",)),
    "to_dense": Form(_plain(ToDense())),
} | {name: Form(_plain(op)) for name, op in ACTIVATIONS.items()}

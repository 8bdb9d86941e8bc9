"""Tensor and sequence parallelism: one layer's body as a rank along the `tp` axis runs it.

The body's plan says which weights are cut. Every other operator keeps the placement of its input,
and a collective goes wherever an operator needs another. For half a block:

    placement of      norm's input  gathered    q, k, v    output    summed
    tensor            Replicate     Replicate   Shard(-1)  Partial   Replicate
    with sequence     Shard(1)      Replicate   Shard(-1)  Partial   Shard(1)
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, assert_never

from pipesim.errors import ScenarioError
from pipesim.model.divisors import require_divisor
from pipesim.model.graph import Body, Node
from pipesim.model.styles import ByHead, Colwise, Routed, Rowwise, SharedHead, VocabParallel
from pipesim.ops import collectives
from pipesim.ops.activations import Activation, Dropout
from pipesim.ops.attention import Attention
from pipesim.ops.base import Op, Split
from pipesim.ops.combining import Add, AppendToHeads, Concatenate, Multiply
from pipesim.ops.embeddings import Embedding, Positions, TokenType
from pipesim.ops.experts import Unpermute
from pipesim.ops.losses import CrossEntropy, Loss
from pipesim.ops.matmul import Linear
from pipesim.ops.norms import RmsNorm
from pipesim.ops.rotary import Rotary, TemperatureTuning
from pipesim.ops.routing import ExpertLoad, RoutingWeights, TopK
from pipesim.ops.tensor_parallel import (
    PartialPositions,
    RowParallelLinear,
    ShardedRmsNorm,
    VocabParallelCrossEntropy,
    VocabParallelEmbedding,
)
from pipesim.ops.tensors import Spec
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.placements import PARTIAL, REPLICATE, Placement, Shard, local_heads

AXIS, KEY = "tp", "parallel.tensor"

_FEATURES = -1
_BY_SEQUENCE = Shard(collectives.SEQUENCE_DIM)
_BY_ROW = Shard(0)


class ShardedBody(NamedTuple):
    body: Body
    placements: Mapping[str, Placement]
    """Of every tensor, by local name."""
    gradients: Mapping[str, Placement]
    """Of each weight's gradient, as the backward pass leaves it."""


def shard_body(
    body: Body,
    specs: Mapping[str, Spec],
    inputs: Sequence[Placement],
    mesh: Mesh,
    vocab_multiple: int,
) -> ShardedBody:
    """`specs` are those of the whole body's tensors."""
    return _Sharder(body, specs, inputs, mesh, vocab_multiple).sharded()


class _Sharder:
    def __init__(
        self,
        body: Body,
        specs: Mapping[str, Spec],
        inputs: Sequence[Placement],
        mesh: Mesh,
        vocab_multiple: int,
    ):
        self._body, self._specs, self._ranks = body, specs, mesh.size(AXIS)
        self._context_ranks = mesh.size("cp")
        self._sequence_parallel = mesh.sequence_parallel
        self._by_vocab = Shard(0, multiple=vocab_multiple)
        self._placed: dict[str, Placement] = dict(zip(body.inputs, inputs, strict=True))
        self._gradients: dict[str, Placement] = {}
        self._nodes: list[Node] = []
        self._exchanged: dict[str, str] = {}
        """For a tensor that has been through a collective, the result. Later readers share it."""

    def sharded(self) -> ShardedBody:
        for node in self._body.nodes:
            if isinstance(node.op, Attention):
                self._check_heads(node.op)
        for node in self._body.nodes:
            self._shard_node(node)
        is_loss = isinstance(self._body.nodes[-1].op, Loss)  # which is only ever reported
        outputs = tuple(name if is_loss else self._summed(name) for name in self._body.outputs)
        weights = dict(self._body.weights)
        for name, weight in weights.items():
            if isinstance(placement := self._placed[name], Shard):
                spec = placement.local_spec(weight.spec, self._ranks)
                weights[name] = weight._replace(spec=spec, parameters=None)
        body = Body(self._body.inputs, weights, tuple(self._nodes), outputs)
        return ShardedBody(body, self._placed, self._gradients)

    def _check_heads(self, op: Attention) -> None:
        require_divisor(self._ranks, op.heads, "heads", KEY)
        if self._ranks % op.kv_heads:  # more ranks than key heads hold copies of them
            require_divisor(self._ranks, op.kv_heads, "kv_heads", KEY)

    def _shard_node(self, node: Node) -> None:
        match style := self._body.plan.get(node.name):
            case Colwise(heads):
                if not heads:
                    width = self._specs[node.name].shape[-1]
                    require_divisor(self._ranks, width, node.name.partition(".")[0], KEY)
                self._column_parallel(node, Shard(0, heads))
            case Rowwise():
                self._row_parallel(node)
            case VocabParallel() if isinstance(node.op, Embedding):
                self._place_weights(node.operands[1:], self._by_vocab)
                lookup = VocabParallelEmbedding(**vars(node.op), axis=AXIS)
                self._emit(node._replace(op=lookup), PARTIAL)
            case VocabParallel():
                self._column_parallel(node, self._by_vocab)
            case ByHead(count):
                self._by_head(node, Shard(0, (count,)))
            case SharedHead():
                x = self._whole(self._summed(node.operands[0]), node)
                self._emit(node._replace(operands=(x,)), Shard(_FEATURES, (1,)))
            case Routed():
                self._routed(node)
            case None if isinstance(node.op, ExpertLoad):
                self._summed_over_tokens(node)
            case None if isinstance(node.op, Loss):
                self._loss(node)
            case None:
                self._follow(node)
            case _:
                assert_never(style)

    def _column_parallel(self, node: Node, rows: Shard) -> None:
        x, *weights = node.operands
        self._place_rows(weights, rows)
        x = self._whole(self._summed(x), node)
        self._emit(node._replace(operands=(x, *weights)), replace(rows, dim=_FEATURES))

    def _by_head(self, node: Node, rows: Shard) -> None:
        self._place_rows([name for name in node.operands if name in self._body.weights], rows)
        op, placement = node.op, self._placed[node.operands[0]]
        if isinstance(op, RmsNorm):
            op = ShardedRmsNorm(AXIS, self._ranks, op) if self._ranks > 1 else op
        elif (own := _on_shard(op, _FEATURES, self._ranks)) is None:
            raise _cannot(node, placement)
        else:
            op = own
        self._emit(node._replace(op=op), placement)

    def _row_parallel(self, node: Node) -> None:
        x, weight, *bias = node.operands
        if _dim(self._placed[x]) != _FEATURES:
            raise _cannot(node, self._placed[x])
        self._place_weights([weight], Shard(1))
        self._place_weights(bias, REPLICATE)
        self._emit(node._replace(op=RowParallelLinear(AXIS)), PARTIAL)

    def _routed(self, node: Node) -> None:
        """The experts see each token once, so ranks that have the same tokens share them out."""
        weights = [name for name in node.operands if name in self._body.weights]
        self._place_weights(weights, REPLICATE)
        operands = tuple(name if name in weights else self._own(name) for name in node.operands)
        if not isinstance(node.op, Unpermute):
            self._emit(node._replace(operands=operands), _BY_ROW)
            return
        node = node._replace(operands=operands)
        seq = self._specs[node.name].shape[_BY_SEQUENCE.dim] // self._context_ranks
        if self._sequence_parallel or self._ranks == 1:
            self._emit(node, _BY_SEQUENCE if self._sequence_parallel else REPLICATE)
        else:
            self._emit_whole(node, collectives.GatherToReplicatedRegion(AXIS, self._ranks, seq))

    def _own(self, name: str) -> str:
        """The rank's own tokens of a tensor."""
        if self._placed[name := self._summed(name)] != REPLICATE or self._ranks == 1:
            return name
        if (own := f"{name}.scatter") not in self._placed:
            op = collectives.ScatterToSequenceRegion(AXIS, self._ranks)
            self._emit(Node(own, op, (name,)), _BY_SEQUENCE)
        return own

    def _summed_over_tokens(self, node: Node) -> None:
        if self._sequence_parallel:
            self._emit_whole(node, collectives.ReduceFromRegion(AXIS, self._ranks))
        else:
            self._emit(node, REPLICATE)

    def _emit_whole(self, node: Node, collective: Op) -> None:
        """The node's name goes to the collective that makes its result whole on every rank."""
        self._nodes.append(node._replace(name=(own := f"{node.name}.local")))
        self._emit(Node(node.name, collective, (own,)), REPLICATE)

    def _loss(self, node: Node) -> None:
        prediction, target = node.operands
        placement = self._placed[prediction]
        if isinstance(node.op, CrossEntropy) and _dim(placement) == _FEATURES:
            vocab = self._specs[prediction].shape[-1]
            self._emit(
                node._replace(op=VocabParallelCrossEntropy(AXIS, self._ranks, vocab)), REPLICATE
            )
        else:  # each rank scores its own part, against its part of the targets
            self._placed[target] = placement
            self._emit(node, REPLICATE if placement == REPLICATE else PARTIAL)

    def _follow(self, node: Node) -> None:
        """An operator with no style keeps its weights whole, and the placement of its input."""
        weights = [name for name in node.operands if name in self._body.weights]
        if isinstance(node.op, Positions) and self._placed[node.operands[0]] == PARTIAL:
            self._place_weights(weights, REPLICATE)
            self._emit(node._replace(op=PartialPositions(**vars(node.op), axis=AXIS)), PARTIAL)
            return
        operands = tuple(name if name in weights else self._summed(name) for name in node.operands)
        first, *others = [self._placed[name] for name in operands if name not in weights]
        if any(_dim(other) != _dim(first) for other in others):
            raise _cannot(node, first, *others)
        if not isinstance(first, Shard):
            self._place_weights(weights, REPLICATE)
            self._emit(node._replace(operands=operands), REPLICATE)
            return
        if (op := _on_shard(node.op, first.dim, self._ranks)) is None:
            raise _cannot(node, first)
        # A rank sees only its part of the input, so it has only a part of these gradients.
        self._place_weights(weights, REPLICATE, gradient=PARTIAL)
        self._emit(
            Node(node.name, op, operands), Shard(first.dim) if isinstance(op, Attention) else first
        )

    def _summed(self, name: str) -> str:
        """The tensor, or its sum if the ranks hold only partial ones."""
        if self._placed[name] != PARTIAL:
            return name
        if not self._sequence_parallel:
            return self._exchange(name, name, "sum", collectives.ReduceFromRegion, REPLICATE)
        if (seq := self._specs[name].shape[_BY_SEQUENCE.dim]) % self._ranks:
            message = (
                f"needs batch.seq = {seq} to be a multiple of the tensor degree {self._ranks}."
            )
            raise ScenarioError(message, "parallel.sequence")
        op = collectives.ReduceScatterToSequenceRegion
        return self._exchange(name, name, "sum", op, _BY_SEQUENCE)

    def _whole(self, name: str, reader: Node) -> str:
        """The tensor on every rank, for readers that each give it a part of its gradient."""
        ops = {
            REPLICATE: collectives.CopyToRegion,
            _BY_SEQUENCE: collectives.GatherFromSequenceRegion,
        }
        if (op := ops.get(self._placed[name])) is None:
            raise _cannot(reader, self._placed[name])
        return self._exchange(name, reader.name, "input", op, REPLICATE)

    def _exchange(
        self,
        name: str,
        beside: str,
        role: str,
        op: type[collectives.RegionBoundary],
        result: Placement,
    ) -> str:
        """The new node is named for its role, such as `ffn.sum` beside `ffn.down`."""
        if self._ranks == 1:
            self._placed[name] = result
            return name
        if name not in self._exchanged:
            scope, dot, _ = beside.rpartition(".")
            short = scope + dot + role
            own = f"{beside}.{role}" if short in self._placed or short in self._specs else short
            self._emit(Node(own, op(AXIS, self._ranks), (name,)), result)
            self._exchanged[name] = own
        return self._exchanged[name]

    def _place_weights(
        self, weights: Sequence[str], placement: Placement, gradient: Placement | None = None
    ) -> None:
        self._placed |= dict.fromkeys(weights, placement)
        self._gradients |= dict.fromkeys(weights, gradient or placement)

    def _place_rows(self, weights: Sequence[str], rows: Shard) -> None:
        is_partial = rows.copies(self._ranks) > 1
        self._place_weights(weights, rows, gradient=replace(rows, sums_copies=is_partial))

    def _emit(self, node: Node, placement: Placement) -> None:
        self._nodes.append(node)
        self._placed[node.name] = placement


def _on_shard(op: Op, dim: int, ranks: int) -> Op | None:
    """The operator for a rank that has only its part of that dimension. None if it needs it all."""
    match op:
        case Activation() | Add() | Multiply():
            return op
        case Dropout():
            return replace(op, splits=(*op.splits, Split(AXIS, ranks, dim)))
        case Attention() if dim == _FEATURES:
            heads, kv_heads = local_heads(op.heads, ranks), local_heads(op.kv_heads, ranks)
            splits = (*op.splits, Split(AXIS, ranks, 1))
            return replace(op, heads=heads, kv_heads=kv_heads, splits=splits)
        case Rotary() if dim == _FEATURES:
            return replace(op, heads=local_heads(op.heads, ranks))
        case AppendToHeads() | TemperatureTuning() if dim == _FEATURES:
            return op
        case RmsNorm() if op.head_width:
            return op
        case Linear() | RmsNorm() | TokenType() | Concatenate(axis=-1) if dim != _FEATURES:
            return op
        case TopK() | RoutingWeights() if dim != _FEATURES:
            return op
    return None


def _dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard) else None


def _cannot(node: Node, *placements: Placement) -> ScenarioError:
    found = " and ".join(map(str, placements))
    return ScenarioError(f"{node.name!r} ({node.op.name}) cannot run on {found}. Set it to 1.", KEY)

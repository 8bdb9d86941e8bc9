"""Attention under context parallelism, in each of the three ways in which ranks exchange tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pipesim.cost.kernel_rules.work import Site, Work, in_fp32, memory_bound
from pipesim.ops.base import Kernel, streaming
from pipesim.ops.ring_attention import RingAttention
from pipesim.ops.tensors import Spec
from pipesim.parallel.placements import local_heads


def context_attention(
    site: Site, exchange: str, plain: Callable[[Site], Work], fused: bool
) -> Work:
    """`plain` gives what attention costs on one device, and `fused` says if that is one kernel."""
    ranks = _ContextRanks(site)
    if exchange == "all-to-all":
        return ranks.all_to_all(plain)
    work = ranks.own_queries(plain, fused)
    return ranks.ring(work, fused) if exchange == "ring" else ranks.all_gather(work)


class _ContextRanks:
    def __init__(self, site: Site):
        assert isinstance(site.op, RingAttention)
        self._site, self._op, self._core, self._ranks = site, site.op, site.op.core, site.op.ranks
        self._shape = self._core.shape(site.operands)
        self._kv = self._tokens(self._core.kv_heads * sum(self._shape[3:]))
        """A rank's own keys and values."""

    def own_queries(self, plain: Callable[[Site], Work], fused: bool) -> Work:
        """The work on a rank's queries and everyone's keys, without the traffic."""
        site, op = self._site, self._op
        if fused:
            return plain(site)
        heads, kv_heads = self._core.heads, self._core.kv_heads
        q, k, v = self._qkv(heads, kv_heads)
        work = plain(self._plain_site(heads, kv_heads, q, op.whole(k), op.whole(v)))
        return work._replace(saved=work.saved._replace(operands=tuple(range(len(site.operands)))))

    def ring(self, work: Work, fused: bool) -> Work:
        """One block is in use while the next arrives, and partial results are merged in fp32."""
        ranks, kv, output = self._ranks, self._kv, self._site.output
        forward, backward = (
            self._per_key_block(each, ranks) for each in (work.forward, work.input_grad)
        )
        merging = memory_bound("elementwise", output, *[3] * (ranks - 1)) if fused else []
        summing = memory_bound("elementwise", kv, *[3] * (ranks - 1))
        return work._replace(
            forward=[*forward, *merging, self._traffic("ring_pass", self._op.whole(kv))],
            input_grad=[
                *backward,
                *merging,
                *summing,
                *[self._traffic("ring_pass", self._op.whole(kv))] * 2,  # keys, and their gradients
            ],
            forward_scratch_bytes=work.forward_scratch_bytes
            + 2 * kv.size_bytes
            + in_fp32(output).size_bytes,
            backward_scratch_bytes=work.backward_scratch_bytes + 4 * kv.size_bytes,
        )

    def all_gather(self, work: Work) -> Work:
        """Only its own keys are saved, so the backward pass gathers them again."""
        whole = self._op.whole(self._kv)
        gather = [self._traffic("all_gather", whole), *memory_bound("strided", whole, 2)]
        scatter = [*memory_bound("strided", whole, 2), self._traffic("reduce_scatter", whole)]
        return work._replace(
            forward=[*gather, *work.forward],
            input_grad=[*gather, *work.input_grad, *scatter],
            forward_scratch_bytes=work.forward_scratch_bytes + whole.size_bytes,
            backward_scratch_bytes=work.backward_scratch_bytes + 2 * whole.size_bytes,
        )

    def all_to_all(self, plain: Callable[[Site], Work]) -> Work:
        """Ulysses (Jacobs et al., 2023): each rank gets all tokens for a share of the heads."""
        core, ranks, site = self._core, self._ranks, self._site
        heads, kv_heads = local_heads(core.heads, ranks), local_heads(core.kv_heads, ranks)
        qkv = [*map(self._op.whole, self._qkv(heads, kv_heads))]
        work = plain(self._plain_site(heads, kv_heads, *qkv))
        # One copy groups the heads by rank, and another puts the runs of tokens in order.
        exchanges = [
            kernel
            for each in (*qkv, site.output)
            for kernel in (*memory_bound("strided", each, 2, 2), self._traffic("all_to_all", each))
        ]
        # The kernel saves the exchanged tensors, which take the place of the operands.
        qkv_bytes = sum(each.size_bytes for each in qkv)
        extra_bytes = work.saved.extra_bytes + work.saved.output * site.output.size_bytes
        extra_bytes += qkv_bytes - sum(each.size_bytes for each in site.operands[:3])
        return work._replace(
            forward=[*work.forward, *exchanges],
            input_grad=[*work.input_grad, *exchanges],
            saved=work.saved._replace(
                operands=tuple(range(len(site.operands))), output=False, extra_bytes=extra_bytes
            ),
            forward_scratch_bytes=work.forward_scratch_bytes + qkv_bytes,
            backward_scratch_bytes=work.backward_scratch_bytes + qkv_bytes,
        )

    def _tokens(self, width: int) -> Spec:
        return self._site.output.reshaped(*self._shape[:2], width)

    def _qkv(self, heads: int, kv_heads: int) -> list[Spec]:
        qk_width, value_width = self._shape[3:]
        return [*map(self._tokens, (heads * qk_width, kv_heads * qk_width, kv_heads * value_width))]

    def _plain_site(self, heads: int, kv_heads: int, *qkv: Spec) -> Site:
        """Plain attention on these tensors."""
        site, core = self._site, replace(self._core, heads=heads, kv_heads=kv_heads)
        return site._replace(
            op=core,
            operands=[*qkv, *site.operands[3:]],
            output=qkv[0].reshaped(*qkv[0].shape[:2], heads * self._shape.value_width),
            of_inputs=[any(site.of_inputs)] * 3 + list(site.of_inputs[3:]),
            of_weights=[False] * 3 + list(site.of_weights[3:]),
        )

    def _traffic(self, collective: str, tensor: Spec) -> Kernel:
        return streaming(collective, 0, tensor)._replace(axis=self._op.axis)

    @staticmethod
    def _per_key_block(kernels: Sequence[Kernel], blocks: int) -> list[Kernel]:
        """A fused kernel is launched for each block of keys, and reads the queries each time."""
        cut = []
        for kernel in kernels:
            count = blocks if kernel.kind.startswith("attention") else 1
            cut += [kernel._replace(flops=kernel.flops / count)] * count
        return cut

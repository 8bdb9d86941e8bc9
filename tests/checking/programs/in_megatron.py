"""python in_megatron.py TENSOR,PIPELINE,DATA [OPTION...]: Megatron-Core's GPT and its optimizer."""

import re
import sys
import zlib
from pathlib import Path

import torch
from common import BATCH, HIDDEN, OPTIONS, SEQ, VOCAB, WIDTH, batches, on_ranks
from megatron.core import distributed, mpu, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

sys.path.append(str(Path(__file__).parents[2]))
from real_frameworks import cpu_as_cuda

TENSOR, PIPELINE, DATA = map(int, sys.argv[1].split(","))
DTYPE = torch.bfloat16 if "bf16" in OPTIONS else torch.float32


def load(model):
    """As from one checkpoint: each matrix is drawn whole, from a seed that its name gives."""
    for name, weight in model.named_parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)
        if layer := re.search(r"layers\.(\d+)", name):
            name = name.replace(layer[0], str(model.decoder.layers[int(layer[1])].layer_number))
        if weight.dim() == 2:
            name = name.replace("output_layer", "embedding.word_embeddings")
            ways, axis = (TENSOR, weight.partition_dim) if weight.tensor_model_parallel else (1, 0)
            shape = [size * ways if i == axis else size for i, size in enumerate(weight.shape)]
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            halves = (0.05 * torch.randn(shape, generator=generator)).chunk(
                1 + ("fc1" in name), axis
            )
            own = mpu.get_tensor_model_parallel_rank() % ways
            weight.data.copy_(torch.cat([half.chunk(ways, axis)[own] for half in halves], axis))


def forward_step(data, model):
    tokens, targets = next(data)
    positions, mask = torch.arange(SEQ).expand_as(tokens), torch.ones(1, 1, SEQ, SEQ).triu(1).bool()
    counted = targets >= 0
    losses = model(tokens, positions, mask, labels=targets.clamp(min=0))
    return losses, lambda each: ((each * counted).sum(), counted.sum().int(), {})


def train(rank):
    cpu_as_cuda.install()
    mpu.initialize_model_parallel(TENSOR, PIPELINE)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    formats = {"bf16": "bf16" in OPTIONS, "params_dtype": DTYPE}
    config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        ffn_hidden_size=HIDDEN,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        tensor_model_parallel_size=TENSOR,
        pipeline_model_parallel_size=PIPELINE,
        pipeline_dtype=DTYPE,
        use_cpu_initialization=True,
        finalize_model_grads_func=None
        if "unfinalized" in OPTIONS
        else distributed.finalize_model_grads,
        **formats,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCAB,
        SEQ,
        pre_process=mpu.is_pipeline_first_stage(),
        post_process=mpu.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )
    load(model)
    sharding = {"use_distributed_optimizer": DATA > 1}
    model = distributed.DistributedDataParallel(
        config,
        distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharding),
        Float16Module(config, model) if "bf16" in OPTIONS else model,
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, **formats, **sharding), [model])
    size = BATCH if TENSOR * PIPELINE * DATA == 1 else 1
    for tokens, targets in batches(mpu.get_data_parallel_rank(), DATA):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=zip(tokens.split(size), targets.split(size), strict=True),
            model=[model],
            num_microbatches=len(tokens) // size,
            seq_length=SEQ,
            micro_batch_size=size,
        )
        optimizer.step()


if __name__ == "__main__":
    on_ranks(train, TENSOR * PIPELINE * DATA)

"""On one rank: Megatron-Core's GPT, schedules and optimizer, set up as pretrain_gpt.py does."""

import torch
from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from real_frameworks import cpu_as_cuda
from real_frameworks.megatron_arguments import parse
from real_frameworks.oracle import STEPS, distance_and_size

# Our modules that make up each of Megatron's. Of several, a model has only some.
_OUTSIDE_BLOCKS = {
    "embedding.word_embeddings": "embed",
    "embedding.position_embeddings": "embed.positions",
    "decoder.final_layernorm": "norm",
    "output_layer": "head",
}
_IN_BLOCKS = {
    "input_layernorm": ["attention.norm"],
    "self_attention.linear_qkv": ["attention.qkv", "attention.q", "attention.k", "attention.v"],
    "self_attention.linear_proj": ["attention.output"],
    "pre_mlp_layernorm": ["ffn.norm"],
    "mlp.linear_fc1": ["ffn.gate", "ffn.up"],
    "mlp.linear_fc2": ["ffn.down"],
    "mlp.router": ["ffn.router"],
    "linear_fc1": ["ffn.experts.gate", "ffn.experts.up"],
    "linear_fc2": ["ffn.experts.down"],
}


def train_with_expert_ranks(case):
    """A Mixtral, from the arguments of the Llama that it is apart from its experts."""
    return train(
        case,
        num_moe_experts=case.model.experts,
        moe_router_topk=case.model.experts_per_token,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=2,
    )


def train(case, **experts):
    cpu_as_cuda.install()
    args = parse(case.settings)
    chunk_count = args.chunks if args.chunks > 1 else None
    mpu.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        chunk_count,
        expert_model_parallel_size=experts.get("expert_model_parallel_size", 1),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    config = transformer_config(args, chunk_count, experts)
    models = [build_chunk(args, config, index) for index in range(args.chunks)]
    for model in models:
        for name, weight in model.named_parameters():
            weight.data.copy_(own_part(case.before, model, name))
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)
    chunks = [wrapped(args, config, model) for model in models]
    optimizer = get_megatron_optimizer(optimizer_config(args), chunks)
    config.grad_scale_func = optimizer.scale_loss
    if args.overlap_grad_reduce:
        config.no_sync_func = (
            [each.no_sync for each in chunks] if chunk_count else chunks[0].no_sync
        )
    rates = rate_scheduler(args, optimizer)
    for step in range(STEPS):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        run_schedule(args, chunks, case.batch(step, mpu.get_data_parallel_rank(), args.replicas))
        optimizer.step()
        rates.step(1)
    for chunk in chunks if args.overlap_param_gather else ():
        chunk.disable_forward_pre_hook()  # gathers the last update
    return {
        f"{index}.{name}": distance_and_size(
            weight.detach(),
            *(own_part(each, model, name) for each in (case.before, case.predicted)),
        )
        for index, model in enumerate(models)
        for name, weight in model.named_parameters()
    }


def dtype_of(args):
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32


def same_names(args, *names):
    return {name: getattr(args, name) for name in names}


def transformer_config(args, chunk_count, experts):
    has_bias = not args.disable_bias_linear
    return TransformerConfig(
        **same_names(args, "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads"),
        **same_names(args, "kv_channels", "hidden_dropout", "attention_dropout", "normalization"),
        **same_names(args, "tensor_model_parallel_size", "sequence_parallel", "bf16", "fp16"),
        **same_names(args, "pipeline_model_parallel_size", "pipeline_model_parallel_layout"),
        **same_names(args, "recompute_granularity", "recompute_method", "recompute_num_layers"),
        **same_names(args, "calculate_per_token_loss", "overlap_p2p_comm"),
        virtual_pipeline_model_parallel_size=chunk_count,
        batch_p2p_comm=not args.overlap_p2p_comm,
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        layernorm_epsilon=args.norm_epsilon,
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu,
        bias_activation_fusion=args.swiglu or (has_bias and not args.no_bias_gelu_fusion),
        add_bias_linear=has_bias,
        add_qkv_bias=args.add_qkv_bias or has_bias,
        params_dtype=dtype_of(args),
        pipeline_dtype=dtype_of(args),
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
        **experts,
    )


def build_chunk(args, config, index):
    stage = index * args.pipeline_model_parallel_size + mpu.get_pipeline_model_parallel_rank()
    assert args.vocab_size % (128 * args.tensor_model_parallel_size) == 0, "it would be padded"
    return GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts, normalization=args.normalization),
        args.vocab_size,
        args.max_position_embeddings,
        pre_process=stage == 0,
        post_process=stage == args.chunks * args.pipeline_model_parallel_size - 1,
        vp_stage=index if args.chunks > 1 else None,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        **same_names(args, "position_embedding_type", "rotary_base"),
        rope_scaling=args.use_rope_scaling,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
    )


def wrapped(args, config, model):
    assert not args.use_megatron_fsdp, "Megatron-FSDP needs CUDA"
    options = DistributedDataParallelConfig(
        grad_reduce_in_fp32=args.bf16,
        **same_names(args, "use_distributed_optimizer", "overlap_grad_reduce"),
        **same_names(args, "overlap_param_gather"),
    )
    model = Float16Module(config, model) if args.bf16 or args.fp16 else model
    return DistributedDataParallel(config, options, model)


def optimizer_config(args):
    return OptimizerConfig(
        **same_names(args, "optimizer", "lr", "sgd_momentum", "weight_decay", "clip_grad"),
        **same_names(args, "bf16", "fp16", "initial_loss_scale", "hysteresis"),
        **same_names(args, "use_distributed_optimizer", "overlap_param_gather"),
        params_dtype=dtype_of(args),
    )


def rate_scheduler(args, optimizer):
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=args.lr,
        min_lr=0.0,
        lr_warmup_steps=0,
        lr_decay_steps=STEPS,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay,
        end_wd=args.weight_decay,
        wd_incr_steps=STEPS,
        wd_incr_style="constant",
    )


def run_schedule(args, chunks, batch):
    seq, size = args.seq_length, args.micro_batch_size
    tokens, targets = (torch.tensor(batch[name]).split(size) for name in ("tokens", "target"))
    positions, future = torch.arange(seq).expand(size, seq), torch.ones(1, 1, seq, seq).triu(1) > 0

    def forward(micro_batches, model):
        inputs, target = next(micro_batches)
        counts = target >= 0
        losses = model(inputs, positions, future, labels=target * counts)
        return losses, lambda losses: (losses[counts].sum(), counts.sum().int(), {})

    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[zip(tokens, targets, strict=True) for _ in chunks],
        model=chunks,
        num_microbatches=args.global_batch_size // (size * args.replicas),
        seq_length=seq,
        micro_batch_size=size,
    )


def own_part(weights, model, name):
    """This rank's share of our weights, in the layout of Megatron's parameter."""
    (module, _, kind), expert = name.rpartition("."), ...
    if module in _OUTSIDE_BLOCKS:
        names = [f"{_OUTSIDE_BLOCKS[module]}.{kind}"]
        names = ["embed.weight"] if module == "output_layer" and names[0] not in weights else names
    else:
        _, _, index, module = module.split(".", 3)
        layer = model.decoder.layers[int(index)]
        block = layer.layer_number - 1
        if module.startswith("mlp.experts.local_experts"):
            *_, local, module = module.split(".")
            expert = layer.mlp.local_expert_indices[int(local)]
        names = [f"block.{block}.{each}.{kind}" for each in _IN_BLOCKS[module]]
    parts = [torch.tensor(weights[each][expert]) for each in names if each in weights]
    if module.endswith("linear_qkv"):  # each key head lies beside its value and its queries
        parts = parts if len(parts) == 3 else parts[0].chunk(3)
        groups = [each.unflatten(0, (model.config.num_query_groups, -1)) for each in parts]
        parts = [torch.cat(groups, dim=1).flatten(end_dim=1)]
    parameter = model.get_parameter(name)
    if not getattr(parameter, "tensor_model_parallel", False):
        return parts[0]
    ranks, rank = mpu.get_tensor_model_parallel_world_size(), mpu.get_tensor_model_parallel_rank()
    return torch.cat([each.chunk(ranks, parameter.partition_dim)[rank] for each in parts])

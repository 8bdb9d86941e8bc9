"""The flags of pretrain_gpt.py that an export may use, with their types, defaults and rules.

Megatron-Core's wheel has no argument parser. These are as in Megatron-LM d98e8a64dd.
"""

from argparse import ArgumentParser

VALUES = {
    "num-layers": (int, None),
    "hidden-size": (int, None),
    "ffn-hidden-size": (int, None),
    "num-attention-heads": (int, None),
    "kv-channels": (int, None),
    "num-query-groups": (int, 1),
    "vocab-size": (int, None),
    "seq-length": (int, None),
    "max-position-embeddings": (int, None),
    "position-embedding-type": (str, "learned_absolute"),
    "rotary-base": (int, 10000),
    "rope-scaling-factor": (float, 8.0),
    "rotary-seq-len-interpolation-factor": (int, None),
    "normalization": (str, "LayerNorm"),
    "norm-epsilon": (float, 1e-5),
    "hidden-dropout": (float, 0.1),
    "attention-dropout": (float, 0.1),
    "attention-backend": (str, "auto"),
    "tensor-model-parallel-size": (int, 1),
    "pipeline-model-parallel-size": (int, 1),
    "pipeline-model-parallel-layout": (str, None),
    "data-parallel-sharding-strategy": (str, "optim_grads_params"),
    "ckpt-format": (str, "torch_dist"),
    "micro-batch-size": (int, None),
    "global-batch-size": (int, None),
    "optimizer": (str, "adam"),
    "sgd-momentum": (float, 0.9),
    "lr": (float, None),
    "lr-decay-style": (str, "linear"),
    "weight-decay": (float, 0.01),
    "clip-grad": (float, 1.0),
    "initial-loss-scale": (float, 2**32),
    "hysteresis": (int, 2),
    "recompute-granularity": (str, None),
    "recompute-method": (str, None),
    "recompute-num-layers": (int, None),
}
SWITCHES = (
    *("group-query-attention", "untie-embeddings-and-output-weights", "use-rope-scaling"),
    *("swiglu", "no-bias-gelu-fusion", "disable-bias-linear", "add-qkv-bias", "bf16", "fp16"),
    *("sequence-parallel", "use-distributed-optimizer", "use-megatron-fsdp", "tp-comm-overlap"),
    *("overlap-grad-reduce", "overlap-param-gather", "no-overlap-p2p-communication"),
    "calculate-per-token-loss",
)


def parse(settings):
    """Fails on a flag that is not above, and on what `validate_args` would refuse."""
    parser = ArgumentParser(allow_abbrev=False, exit_on_error=False)
    for name, (kind, default) in VALUES.items():
        parser.add_argument(f"--{name}", type=kind, default=default)
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    args, unknown = parser.parse_known_args(settings["arguments"])
    assert not unknown, f"unknown flags: {unknown}"

    ranks, tensor = args.pipeline_model_parallel_size, args.tensor_model_parallel_size
    args.replicas, rest = divmod(settings["world_size"], ranks * tensor)
    assert not rest
    assert args.global_batch_size % (args.micro_batch_size * args.replicas) == 0
    args.chunks, rest = divmod((args.pipeline_model_parallel_layout or "").count("|") + 1, ranks)
    assert not rest
    args.overlap_p2p_comm = args.chunks > 1 and not args.no_overlap_p2p_communication
    assert args.chunks == 1 or ranks > (1 if args.overlap_p2p_comm else 2)
    assert args.max_position_embeddings >= args.seq_length
    assert args.sequence_parallel or not args.tp_comm_overlap
    assert args.recompute_granularity != "selective" or args.recompute_method is None
    if args.overlap_param_gather:
        assert args.use_distributed_optimizer
        assert args.overlap_grad_reduce
    assert args.use_megatron_fsdp == (args.ckpt_format == "fsdp_dtensor")
    has_one_connection = settings["environment"].get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
    assert has_one_connection == (tensor > 1 and not args.use_megatron_fsdp)  # before Blackwell
    return args

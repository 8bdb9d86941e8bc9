"""Arguments that change a job's time, memory or weights, and that no scenario key expresses."""

from pipesim.frameworks.settings import NOT_OFFLOADED, JobSettings, Unknown, typed

BY_BLOCK = "Each block is recomputed by itself here, and keeps its input."
_REASONS = {
    "The blocks are plain attention and feed-forward ones here.": (
        *("hybrid-layer-pattern", "hybrid-override-pattern", "experimental-attention-variant"),
        *("heterogeneous-layers-config-path", "enable-mhc-connections", "attention-output-gate"),
        *("moe-latent-size", "spec", "yaml-cfg", "retro-add-retriever"),
        *("heterogeneous-layers-config-encoded-json", "is-hybrid-model"),
    ),
    "No family has this part.": (
        *("embed-layernorm", "xielu", "apply-residual-connection-post-layernorm"),
        *("mtp-use-repeated-layer", "fp32-residual-connection", "use-mup", "qk-clip"),
    ),
    NOT_OFFLOADED: (
        *("optimizer-cpu-offload", "cpu-offloading-num-layers", "cpu-optimizer"),
        *("fine-grained-activation-offloading", "checkpoint-in-cpu", "moe-paged-stash"),
    ),
    "Each tensor rank keeps a recomputed block's whole input here.": (
        *("distribute-saved-activations", "distribute-checkpointed-activations"),
        "partition-activations",
    ),
    "The schedule is the plain one here.": (
        *("defer-embedding-wgrad-compute", "delay-wgrad-compute", "enable-zbh1-pipeline"),
        *("overlap-param-gather-with-optimizer-step", "moe-shared-expert-overlap"),
        "overlap-p2p-communication-warmup-flush",
    ),
    "Ranks fill the nodes in the order tensor, context, data, pipeline here.": (
        "use-tp-pp-dp-mapping",
    ),
    "Every sequence is shared by all context ranks, and is whole on them here.": (
        *("hybrid-context-parallel", "ds-sequence-parallel-fpdt", "mlp-chunks-for-training"),
    ),
    "Weights are stored and gathered in 16 bits here.": ("fp8-param-gather", "fp4-param-gather"),
    "Every block has the same number format here.": ("first-last-layers-bf16",),
    "All of a block's linear layers are in fp8 here, and attention is not.": (
        *("no-fp8-wgrad", "fp8-dot-product-attention", "fp8-multi-head-attention"),
    ),
    "Master weights are in fp32 here.": ("main-params-dtype",),
    "The vocabulary is padded to a multiple of 128 on each tensor rank here.": (
        "make-vocab-size-divisible-by",
    ),
    "The kernels are the usual ones here.": ("deterministic-mode", "fp16-lm-cross-entropy"),
    "The routers have no z-loss here.": ("moe-z-loss-coeff",),
    "Training in fp4 is not modelled, so the matmuls take 16 bits.": ("fp4-format",),
    "Attention spans the whole sequence here, so packed documents run faster than estimated.": (
        "dataloader-inter-document-masking",
    ),
    "Weights are sharded only over the tensor ranks and by ZeRO here.": (
        *("gtp-weight-remat-size", "expert-gtp-weight-remat-size", "enable-full-sharding-in-hsdp"),
        "outer-dp-sharding-strategy",
    ),
    "The batch is at its final size here.": ("rampup-batch-size", "step-batch-size-schedule"),
    "All weights train here.": ("freeze-all-layers",),
    "The sizes are the arguments' here, and not the checkpoint's.": ("use-checkpoint-args",),
}
_NO_OP_VALUES = {
    "cpu-offloading-num-layers": (0,),
    "moe-z-loss-coeff": (0,),
    "mlp-chunks-for-training": (1,),
    "gtp-weight-remat-size": (1,),
    "expert-gtp-weight-remat-size": (1,),
    "outer-dp-sharding-strategy": ("no_shard",),
    "main-params-dtype": ("fp32", "torch.float32"),
    "make-vocab-size-divisible-by": (128,),
}


def leave_out_the_rest(settings: JobSettings) -> None:
    for reason, names in _REASONS.items():
        for name in names:
            if name in settings and typed(settings.given[name]) not in _NO_OP_VALUES.get(name, ()):
                settings.leave_out(name, reason)
    if settings.get("optimizer", "adam") not in ("adam", "sgd"):
        settings.leave_out("optimizer", "Its state and its update are Adam's here.")
    if settings.get("position-embedding-type") in ("alibi", "relative"):
        settings.leave_out("position-embedding-type", "The scores get no bias here.")
    ranks = settings.count("pipeline-model-parallel-size", 1)
    if settings.get(name := "microbatch-group-size-per-virtual-pipeline-stage", ranks) != ranks:
        settings.leave_out(name, "A group has one micro-batch for each rank here.")
    for name, found in settings.given.items():
        if isinstance(found, list) and isinstance(found[-1], Unknown) and "path" not in name:
            settings.notes.append(f"Any arguments in {found[-1]}, after --{name}, are not read.")

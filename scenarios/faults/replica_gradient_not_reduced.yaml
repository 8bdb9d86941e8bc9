# Reported in https://github.com/NVIDIA/Megatron-LM/issues/1446
description: Under sequence parallelism, each tensor rank updates the norms from its own tokens.
model:
  transformer: {family: llama, layers: 4, hidden: 32, heads: 4, ffn: 64, vocab: 101, tied: true}
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2, tensor: 2, sequence: true}
training: {optimizer: adamw}
runtime: {replica_gradient: none}
expect: {parity: fail, cause: replica-gradient-not-reduced}

# Constructed. Megatron-core guards against it: https://github.com/NVIDIA/Megatron-LM/blob/d98e8a64dd/megatron/core/optimizer/optimizer.py
description: One rank's fp16 gradients overflow, and only that rank skips the update.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: false}
  dtype: fp16
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {overflow_check: local}
expect: {parity: fail, cause: overflow-decided-locally}

# Reported in https://github.com/NVIDIA/Megatron-LM/issues/7513
description: Each context rank divides its loss by its own count of targets.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 16, padding: 0.4}
hardware: {device: h100-sxm}
parallel: {pipeline: 2, context: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {context_loss: per-shard}
expect: {parity: fail, cause: mean-of-means}

# Reported in https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/5380
description: The embedding's group is the first and the last rank, but its copy is on the second.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: false, extra_heads: 1}
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
pipeline:
  stages:
    - {layers: [embed, block.0..1], device: 0}
    - {layers: [block.2..3, norm, mtp.0], device: 1}
    - {layers: [head, mtp.0.head], device: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {tie_group: ends}
expect: {parity: fail, cause: tie-gradient-not-reduced}

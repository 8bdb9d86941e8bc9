# Reported in https://github.com/NVIDIA/Megatron-LM/issues/3396
description: A micro-batch whose targets are all masked out divides its loss by zero.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
batch: {micro_batch_size: 1, batches_per_step: 8, seq: 8, padding: 0.85}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {empty_loss: nan}
expect: {parity: fail, cause: not-finite}

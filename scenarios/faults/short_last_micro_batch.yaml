# Constructed, after https://github.com/huggingface/transformers/issues/24725
description: The last micro-batch has one sample for four, yet counts as much as the others.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
batch: {micro_batch_size: 4, global_size: 13, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {loss_scaling: mean-of-means}
expect: {parity: fail, cause: mean-of-means}

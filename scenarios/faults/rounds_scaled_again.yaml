# Reported in https://github.com/pytorch/torchtitan/issues/1733
description: Each call of the schedule divides the gradients of the calls before it again.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
batch: {micro_batch_size: 2, batches_per_step: 4, rounds: 2, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {scale_grads: true}
expect: {parity: fail, cause: samples-reweighted}

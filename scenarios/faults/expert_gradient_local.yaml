# Reported in https://github.com/NVIDIA/Megatron-LM/issues/5956
description: An expert sums the tokens of two ranks, but is averaged over its one replica.
model:
  transformer: {family: mixtral, layers: 2, hidden: 32, heads: 4, ffn: 32, vocab: 101, experts: 4}
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2, data: 2, expert: 2}
training: {optimizer: sgd}
runtime: {expert_gradient: local}
expect: {parity: fail, cause: expert-gradient-scaled}

# Reported in https://github.com/NVIDIA-NeMo/Automodel/issues/3359
description: The experts' balancing loss is not divided by the number of micro-batches.
model:
  transformer: {family: mixtral, layers: 2, hidden: 32, heads: 4, ffn: 32, vocab: 101, experts: 4}
  dtype: bf16
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: adamw, aux_loss: 0.001}
runtime: {aux_loss_scaling: per-micro-batch}
expect: {parity: fail, cause: aux-loss-scaled}

# Found by running DeepSpeed 0.20.4. See clip_grad_norm_ in https://github.com/deepspeedai/DeepSpeed/blob/edaa722126/deepspeed/runtime/utils.py
description: In fp32 under ZeRO 0, DeepSpeed clips every stage by the first stage's norm.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
  dtype: fp32
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: sgd, lr: 0.1, clip_grad_norm: 0.1}
runtime: {framework: deepspeed}
expect: {parity: fail, cause: clip-norm-per-stage}

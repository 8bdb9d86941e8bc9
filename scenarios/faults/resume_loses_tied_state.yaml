# Constructed, after the resume that loses optimizer state in
# https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/3832
description: Saved on one pipeline rank and loaded on two, the head's copy starts Adam anew.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2, data: 2, zero: 1}
training:
  optimizer: adamw
  resume: {step: 2, parallel: {tensor: 2}}
runtime: {resume_state: by-local-name}
expect: {parity: fail, cause: optimizer-state-differs}

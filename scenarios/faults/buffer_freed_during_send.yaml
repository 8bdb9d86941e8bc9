# Reported in https://github.com/NVIDIA/Megatron-LM/pull/4047
description: An output is freed once its send is issued, and the link is still reading it.
model:
  transformer: {family: gpt2, layers: 4, hidden: 32, heads: 4, vocab: 101, tied: true}
batch: {micro_batch_size: 2, batches_per_step: 4, seq: 8}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
training: {optimizer: sgd, lr: 0.1}
runtime: {overlap: true, send_buffer: freed}
expect: {parity: fail, cause: transfer-corrupted}

name: scenario
description: A tied Llama, with the layout left open.
model:
  transformer: {family: llama, layers: 4, hidden: 32, heads: 4, kv_heads: 2, head_width: 8, ffn: 256,
    vocab: 64, tied: true, positions: 16, activation: silu, norm_epsilon: 1e-06, rope_theta: 10000.0,
    qkv_bias: false, output_bias: false, ffn_bias: false}
  weights: random
  dtype: bf16
batch: {micro_batch_size: 1, batches_per_step: 4, global_size: 8, seq: 16}
hardware:
  device: a100-80gb
  count: 4
  link: {bandwidth: 300000000000.0}
  price_per_hour: 2.5
parallel: {pipeline: 2, tensor: 1, data: 2, sequence: false, zero: 3}
pipeline:
  schedule: dualpipe
  chunks: 2
  split: [2, 2]
training: {optimizer: adamw, lr: 0.003, clip_grad_norm: 1.0, recompute: none, master_weights: true, 
    tokens: 1000000000.0}
runtime: {}
expect: {fits: true}

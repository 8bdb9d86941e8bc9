description: A tied Llama, with the layout left open.
model:
  transformer: {family: llama, layers: 4, hidden: 32, heads: 4, kv_heads: 2, vocab: 64, tied: true}
  dtype: bf16
batch: {micro_batch_size: 1, global_size: 8, seq: 16}
hardware: {device: a100-80gb, count: 4, link: 300 GB/s, price_per_hour: 2.5}
parallel: {pipeline: 2}
training: {optimizer: adamw, lr: 0.003, clip_grad_norm: 1.0, tokens: 1e9}
expect: {fits: true}

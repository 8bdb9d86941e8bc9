description: LoRA on Qwen3-4B, whose frozen embedding is tied to its head, over two RTX 4090s.
model:
  huggingface:
    model_type: qwen3
    num_hidden_layers: 36
    hidden_size: 2560
    intermediate_size: 9728
    num_attention_heads: 32
    num_key_value_heads: 8
    rope_theta: 1000000
    tie_word_embeddings: true
  dtype: bf16
  lora: {rank: 16, targets: [q_proj, k_proj, v_proj, o_proj]}
batch: {micro_batch_size: 1, batches_per_step: 16, seq: 1024}
hardware: {device: rtx-4090}
parallel: {pipeline: 2}
pipeline: {schedule: 1f1b, split: even}
training: {optimizer: adamw, clip_grad_norm: 1.0}
expect: {parity: pass, fits: true}

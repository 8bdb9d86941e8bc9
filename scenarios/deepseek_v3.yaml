description: DeepSeek-V3 on 2,048 H800s, with the degrees, schedule and formats of its report.
model:
  huggingface: {model_type: deepseek_v3}  # transformers' defaults are the released sizes
  dtype: bf16
  matmul_dtype: fp8
batch: {micro_batch_size: 1, global_size: 15360, seq: 4096}
hardware: {device: h800, network: 3200 Gb/s}
parallel: {pipeline: 16, data: 128, expert: 64, zero: 1}
pipeline: {schedule: dualpipe, split: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 1]}
training:
  optimizer: adamw
  clip_grad_norm: 1.0
  mtp_layers: 1
  recompute: selective
  recompute_modules: [layernorm, mla_up_proj, moe_act]
runtime:
  fp8_recipe: blockwise
  expert_dispatch: deepep
  routing: balanced  # by the routers' biases
  moment_dtype: bf16
  cross_entropy: fused
expect: {parity: pass, fits: true}

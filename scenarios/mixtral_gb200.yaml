description: Mixtral 8x7B in MXFP8 on 32 GPUs of a GB200 rack, whose NVLink carries all traffic.
model:
  huggingface: {model_type: mixtral}
  dtype: bf16
  matmul_dtype: fp8
batch: {micro_batch_size: 2, batches_per_step: 8, seq: 4096}
hardware: {device: gb200}
parallel: {data: 32, expert: 8, zero: 1}
training: {optimizer: adamw}
runtime: {fp8_recipe: mxfp8, expert_dispatch: deepep, cross_entropy: fused}
expect: {parity: pass, fits: true}

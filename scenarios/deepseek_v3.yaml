description: DeepSeek-V3 on 2,048 H100s, with the degrees and the schedule of its report.
model:
  huggingface: {model_type: deepseek_v3}  # transformers' defaults are the released sizes
  dtype: bf16
batch: {micro_batch_size: 1, batches_per_step: 32, seq: 4096}
hardware: {device: h100-sxm, devices_per_node: 8, network: 3200 Gb/s}
parallel: {pipeline: 16, data: 128, expert: 64, zero: 1}
pipeline: {schedule: dualpipe, split: even}
training: {optimizer: adamw, recompute: full, clip_grad_norm: 1.0, mtp_layers: 1}
expect: {parity: pass, fits: true}

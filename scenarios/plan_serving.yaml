description: For `pipesim plan`. Qwen3 32B in fp8 on four PCIe cards, under bounds on its latency.
model:
  transformer:
    family: qwen3
    layers: 64
    hidden: 5120
    heads: 64
    kv_heads: 8
    head_width: 128
    ffn: 25600
    vocab: 151936
    tied: false
  dtype: bf16
  matmul_dtype: fp8
hardware: {device: rtx-pro-6000, count: 4}
serving:
  {prompt_tokens: 2048, output_tokens: 256, length_spread: 0.2, concurrency: 64, kv_dtype: fp8}
runtime: {framework: vllm}
expect: {tpot_s: < 80 ms, ttft_p90_s: < 3 s}

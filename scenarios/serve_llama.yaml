description: Llama 2 70B under vLLM on eight A100s, answering two requests a second.
model:
  transformer:
    {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn: 28672, vocab: 32000}
  dtype: bf16
hardware: {device: a100-80gb, count: 8}
parallel: {pipeline: 2, tensor: 4}
serving:
  prompt_tokens: 1024
  output_tokens: 256
  requests: 1000
  rate: 2
  max_batch_tokens: 2048
  max_batch_requests: 128
runtime: {framework: vllm}
expect: {ttft_p99_s: < 2 s, tpot_s: < 100 ms}

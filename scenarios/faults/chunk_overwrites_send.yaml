# Reported in https://github.com/vllm-project/vllm/pull/54962
description: A prompt's next chunk is computed into the buffer that the last one is being sent from.
model:
  transformer: {family: llama, layers: 4, hidden: 32, heads: 4, vocab: 101}
serving: {prompt_tokens: 20, output_tokens: 4, requests: 2, max_batch_tokens: 16}
hardware: {device: h100-sxm}
parallel: {pipeline: 4}
runtime: {framework: vllm, send_buffer: freed}
expect: {parity: fail, cause: transfer-corrupted}

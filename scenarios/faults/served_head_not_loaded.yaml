# Reported in https://github.com/sgl-project/sglang/pull/15890
description: The head is tied to the embedding, which the last stage's loader skips as not its own.
model:
  transformer: {family: qwen3, layers: 4, hidden: 32, heads: 4, head_width: 8, vocab: 101, tied: true}
serving: {prompt_tokens: 12, output_tokens: 4, requests: 4}
hardware: {device: h100-sxm}
parallel: {pipeline: 2}
runtime: {framework: sglang, tie_init: unloaded}
expect: {parity: fail, cause: tie-init-differs}

"""Scenarios that serve."""

from scenario_kit import with_keys

ENGINES = ("vllm", "sglang", "tensorrt-llm")
LLAMA_8B = {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8}
LLAMA_8B |= {"ffn": 14336, "vocab": 128256, "tied": False}


def served_8b(**keys):
    """Keys are dotted, with two underscores for each dot."""
    scenario = {
        "model": {"transformer": LLAMA_8B, "dtype": "bf16"},
        "hardware": {"device": "h100-sxm"},
        "serving": {"prompt_tokens": 512, "output_tokens": 64, "requests": 40},
        "runtime": {"framework": "vllm"},
    }
    return with_keys(scenario, **keys)

"""What the PyTorch profile keeps, against what autograd saves in Hugging Face's own models."""

import pytest
from pytest import approx

import pipesim

BATCH, SEQ, HIDDEN, HEADS, VOCAB, BLOCKS = 2, 128, 128, 8, 1000, 2


def saved_bytes(family, kv_heads, attention, dtype):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=HIDDEN,
        num_hidden_layers=BLOCKS,
        num_attention_heads=HEADS,
        num_key_value_heads=kv_heads,
        intermediate_size=4 * HIDDEN,
        vocab_size=VOCAB,
        use_cache=False,
    )
    kind = getattr(transformers, f"AutoModelFor{'Masked' if family == 'bert' else 'Causal'}LM")
    kernel = {"flash": "sdpa", "unfused": "eager"}[attention]
    model = kind.from_config(config, attn_implementation=kernel).eval()  # without dropout
    model.to({"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    tokens = torch.zeros(BATCH, SEQ, dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(tokens, labels=tokens)
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(each.nbytes() for address, each in storages.items() if address not in weights)


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("attention", ["flash", "unfused"])
@pytest.mark.parametrize(
    ("family", "kv_heads"), [("gpt2", HEADS), ("bert", HEADS), ("llama", 2), ("qwen2", 4)]
)
def test_a_model_keeps_what_autograd_saves(family, kv_heads, attention, dtype):
    sizes = {"family": family, "layers": BLOCKS, "hidden": HIDDEN, "ffn": 4 * HIDDEN}
    sizes |= {"heads": HEADS, "kv_heads": kv_heads, "vocab": VOCAB}
    scenario = {
        "model": {"transformer": sizes, "dtype": dtype},
        "batch": {"micro_batch_size": BATCH, "batches_per_step": 1, "seq": SEQ},
        "hardware": {"device": "h100-sxm"},
        "training": {"optimizer": "adamw"},
        "runtime": {"framework": "pytorch", "attention": attention},
    }
    found_bytes = pipesim.estimate(scenario).stages[0].activation_bytes
    assert found_bytes == approx(saved_bytes(family, kv_heads, attention, dtype), rel=0.005)

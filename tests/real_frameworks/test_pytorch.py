import pytest
from real_frameworks.oracle import (
    ADAMW,
    BRANCHED,
    CLIPPED,
    GPT2,
    LLAMA,
    REPLICATED,
    TIED_LLAMA,
    assert_infers_as_transformers_does,
    assert_trains_as_verified,
)

pytestmark = pytest.mark.torch

V = {"pipeline__schedule": "zb-v"}
SEQUENCE = {"parallel__tensor": 2, "parallel__sequence": True}
CLIPPED_ADAMW = ADAMW | {"training__clip_grad_norm": 0.05}
CASES = {
    "tie, clipped": CLIPPED,
    "tie within a rank, replicas": V | CLIPPED | REPLICATED,
    "interleaved replicas, by token": REPLICATED
    | {"pipeline__schedule": "interleaved-1f1b", "runtime": {}},
    "shared blocks": {"model__transformer": LLAMA | {"distinct_blocks": 2}},
    "skip tensors": BRANCHED | {"training__recompute": "full"},
    "ZeRO 1": CLIPPED_ADAMW | REPLICATED | {"parallel__zero": 1},
    "ZeRO 2, split backward": CLIPPED
    | REPLICATED
    | {"parallel__zero": 2, "pipeline__schedule": "zb-h1"},
    "ZeRO 3 in a pipeline": CLIPPED_ADAMW
    | REPLICATED
    | {"parallel__zero": 3, "training__recompute": "full"},
    "ZeRO 3 in a V": V | REPLICATED | {"model__transformer": LLAMA, "parallel__zero": 3},
    "ZeRO 3 alone": CLIPPED | {"parallel": {"data": 2, "zero": 3}},
    "ZeRO 3 with sequence parallelism": CLIPPED | {"parallel": {"data": 2, "zero": 3}} | SEQUENCE,
    "tensor parallelism of an odd vocabulary": CLIPPED
    | {"model__transformer": GPT2 | {"vocab": 37}, "parallel__tensor": 2},
    "sequence parallelism in a V": TIED_LLAMA | CLIPPED | SEQUENCE | V,
    "BERT, sharded": SEQUENCE
    | {"model__transformer": GPT2 | {"family": "bert", "vocab": 9, "padding_index": 6}},
    "full recompute, split backward": V | {"training__recompute": "full"},
    "selective recompute": TIED_LLAMA
    | {"training__recompute": "selective", "runtime__attention": "unfused"},
    "a window, sharded": SEQUENCE
    | {"model__transformer": LLAMA | {"family": "mistral", "window": 3}},
    "local and global blocks": {
        "model__transformer": LLAMA | {"family": "gemma3_text", "window": 3, "local_layers": [0, 2]}
    },
    "frozen weights": {"model__frozen": ["embed.positions", "norm.bias", "block.1.ffn.up"]},
    "a frozen stage": {
        "model": {"transformer": LLAMA, "frozen": ["embed"]},
        "pipeline__split": [0, 4],
    }
    | CLIPPED,
    **{
        f"behind a frozen stage, {schedule}": {
            "model": {"transformer": LLAMA, "frozen": ["embed", "block.0", "block.1"]},
            "pipeline__schedule": schedule,
        }
        for schedule in ("zb-h1", "zb-v", "interleaved-zb", "dualpipe-v")
    },
    "AdamW, sparing the norms": ADAMW | {"runtime__decayed_weights": "matrices"},
    "bf16 with master weights": REPLICATED
    | {"model__dtype": "bf16", "training__master_weights": True, "parallel__zero": 1},
    "fp16": CLIPPED
    | {"model__dtype": "fp16", "training__master_weights": True, "training__loss_scale": 128},
}


@pytest.mark.parametrize("name", CASES)
def test_the_export_trains_to_the_verified_weights(tmp_path, name):
    assert_trains_as_verified("torch", tmp_path, **CASES[name])


@pytest.mark.parametrize("parallel", [{"pipeline": 2, "tensor": 2}, {"data": 2, "zero": 3}])
def test_an_export_for_inference_gives_the_models_outputs(tmp_path, parallel):
    assert_infers_as_transformers_does("torch", tmp_path, parallel=parallel)

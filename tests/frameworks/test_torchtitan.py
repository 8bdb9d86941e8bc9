"""torchtitan's switches, limits and split."""

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.frameworks.torchtitan.split import blocks_by_stage

LLAMA = {"family": "llama", "layers": 8, "hidden": 64, "heads": 4, "vocab": 128, "tied": False}


def titan(**keys):
    scenario = tiny_lm(
        model={"transformer": LLAMA, "dtype": "bf16"},
        parallel={"pipeline": 2, "data": 2, "zero": 3},
        batch__seq=8,
        training={"optimizer": "adamw"},
        runtime={"framework": "torchtitan"},
    )
    return with_keys(scenario, **keys)


@pytest.mark.parametrize(
    ("given", "counts"),
    [
        ((32, 4), [8, 9, 8, 7]),
        ((32, 8), [4, 5, 4, 4, 4, 4, 4, 3]),
        ((126, 8), [15, 16, 16, 16, 16, 16, 16, 15]),
        ((32, 4, 0, 0), [8, 8, 8, 8]),
        ((2, 4), [0, 1, 1, 0]),
        ((6, 1), [6]),
        ((2, 5), None),
        ((6, 4, 3, 1), None),
    ],
)
def test_its_split_counts_the_embedding_and_the_head(given, counts):
    assert blocks_by_stage(*given) == counts


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parallel__zero": 1}, "no ZeRO-1"),
        ({"parallel__zero": 0, "parallel__context": 2}, "only under FSDP"),
        ({"model__dtype": "fp16"}, "bf16 or fp32"),
        ({"model__transformer__tied": True}, "tied weights"),
        ({"training__optimizer": "sgd"}, "Use adamw"),
        ({"training__recompute": "selective"}, "no selective recompute"),
        ({"pipeline__placement": [1, 0]}, "decides the stages' ranks"),
        ({"pipeline__schedule": "dualpipe"}, "no dualpipe schedule"),
    ],
)
def test_what_it_lacks_is_a_warning(keys, words):
    assert not pipesim.estimate(titan()).warnings
    assert any(words in each for each in pipesim.estimate(titan(**keys)).warnings)


def test_its_loop_is_right_with_padding_rounds_and_clipping():
    scenario = titan(
        model__dtype="fp32",
        model__transformer__layers=2,
        batch__padding=0.3,
        batch__rounds=2,
        training__clip_grad_norm=0.01,
    )
    assert pipesim.verify(scenario).verdict == "pass"

"""A pipeline with paged KV caches generates what one device with no cache does."""

import random

import numpy as np
import pytest
from family_kit import DECODERS, tiny_config
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.model.families import FAMILIES
from pipesim.numerics.data import initial_weights
from pipesim.numerics.generation import attention, run
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context
from pipesim.parity.generation import side_by_side, trial
from pipesim.parity.simulated.verification import verify
from pipesim.search.prepare import prepare
from pipesim.serving.scheduler import BlockPool


def served(family="llama", config=(), **keys):
    scenario = {
        "model": {"huggingface": tiny_config(family, **dict(config))},
        "serving": {"prompt_tokens": 9, "output_tokens": 5, "requests": 4, "max_batch_tokens": 6},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 2},
    }
    return with_keys(scenario, **keys)


def check_random(seed, monkeypatch):
    draw, family = random.Random(seed), DECODERS[seed % len(DECODERS)]
    degrees = {"pipeline": draw.choice([1, 2, 2]), "tensor": draw.choice([1, 2])}
    if "experts" in FAMILIES[family].defaults:
        degrees["expert"] = draw.choice([1, degrees["tensor"]])
    serving = {
        "prompt_tokens": draw.randint(1, 12),
        "output_tokens": draw.randint(1, 8),
        "requests": draw.randint(1, 5),
        "length_spread": draw.choice([0, 0.5]),
        "max_batch_tokens": draw.choice([3, 7, 64]),
        "max_batch_requests": draw.choice([2, 3]),
    } | draw.choice([{}, {}, {"concurrency": 2}, {"rate": 500}])
    engine = draw.choice(["vllm", "vllm", "sglang", "tensorrt-llm"])
    tied = {"tie_word_embeddings": draw.random() < 0.5}
    scenario = served(family, tied, serving=serving, parallel=degrees, runtime__framework=engine)
    pool, spare = BlockPool(0, draw.choice([1, 2, 5])), draw.choice([0, 2, 50])
    blocks = spare + pool.blocks_for(pipesim.load(scenario).serving.longest_tokens)
    monkeypatch.setattr(trial, "_own_pool", lambda _: pool._replace(blocks=blocks))
    result = pipesim.verify(scenario)
    assert result.verdict == "pass", (scenario, result.message, result.evidence)
    assert len(result.outputs["tokens"]) == serving["requests"]
    return result


@pytest.mark.parametrize("count", [2 * len(DECODERS), pytest.param(400, marks=pytest.mark.slow)])
def test_random_families_degrees_budgets_and_pools(count, monkeypatch):
    results = [check_random(seed, monkeypatch) for seed in range(count)]
    assert not set.intersection(*(set(each.unexercised) for each in results))


def test_the_tokens_are_those_of_a_plain_greedy_loop(tmp_path):
    rows = np.random.default_rng(0).integers(24, size=(4, 9))
    np.save(tmp_path / "prompts.npy", rows.astype(np.uint16))
    scenario = served("mistral", batch__data=tmp_path / "prompts.npy")
    graph = prepare(pipesim.load(scenario)).graph
    weights = initial_weights(graph, 0, np.dtype(np.float64))
    for _ in range(5):
        logits = run_reference(graph, weights, {"tokens": rows}, Context()).outputs["head"]
        rows = np.column_stack([rows, logits[:, -1].argmax(axis=-1)])
    np.testing.assert_array_equal(pipesim.verify(scenario).outputs["tokens"], rows[:, 9:])


def test_a_token_outside_the_vocabulary_is_refused(tmp_path):
    np.save(tmp_path / "prompts.npy", np.full((4, 9), 24))
    with pytest.raises(pipesim.ScenarioError, match="holds the token 24, outside 0 to 23"):
        pipesim.verify(served(batch__data=tmp_path / "prompts.npy"))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each in ("gpt2", "deepseek_v3") else pytest.mark.slow)
        for each in DECODERS
    ],
)
def test_a_miniature_chunks_mixes_and_preempts(family):
    degrees = {"pipeline": 2, "tensor": 2}
    scenario = served(family, {"tie_word_embeddings": True}, parallel=degrees)
    result = verify(prepare(pipesim.load(scenario)), shrink=True)
    assert (result.verdict, result.miniature, result.unexercised) == ("pass", True, [])


def test_long_requests_to_a_small_model_are_shrunk_too():
    sizes = {"family": "qwen2", "layers": 8, "hidden": 96, "heads": 6, "vocab": 700}
    requests = {"prompt_tokens": 700, "output_tokens": 150, "requests": 120}
    scenario = served(model={"transformer": sizes}) | {"serving": requests}
    assert trial.trial_for(prepare(pipesim.load(scenario))).shrinking


def test_a_large_model_is_verified_on_a_miniature():
    sizes = {"family": "mixtral", "layers": 32, "hidden": 4096, "heads": 32, "experts": 8}
    scenario = served(
        model={"transformer": sizes, "dtype": "bf16", "matmul_dtype": "fp8"},
        serving={"prompt_tokens": 1024, "output_tokens": 256, "kv_dtype": "fp8"},
        parallel={"pipeline": 4, "tensor": 8, "expert": 2},
    )
    result = pipesim.verify(scenario)
    assert (result.verdict, result.miniature) == ("pass", True)
    assert result.unexercised == ["tie-init-differs"]
    assert "cache in fp8, but this check rounds neither" in " ".join(result.notes)
    assert "every matmul unquantized" in result.notes[-1]


def test_a_request_that_can_never_fit_is_said_so():
    result = pipesim.verify(served(serving__memory_share=0.001))
    assert "can never fit" in result.warnings[-1]


def test_a_batch_may_have_more_tokens_than_the_model_has_positions():
    result = pipesim.run(served("gpt2", {"n_positions": 13}, serving__max_batch_tokens=64))
    assert result.parity.verdict == "pass"


def test_training_says_that_it_ran_unquantized_too():
    result = pipesim.verify(tiny_lm(model__dtype="bf16", model__matmul_dtype="fp8"))
    assert "every matmul unquantized" in result.notes[-1]


def test_what_could_not_have_shown_is_listed():
    serving = {"prompt_tokens": 3, "output_tokens": 1, "requests": 1}
    assert pipesim.verify(served("mistral", serving=serving)).unexercised == [
        *("decoding", "chunked prefill", "mixed batches", "preemption", "the attention window"),
        *("tie-init-differs", "transfer-corrupted"),
    ]


def test_latent_attention_caches_only_the_latent_and_the_rotated_key():
    own = trial.trial_for(prepare(pipesim.load(served("deepseek_v3"))))
    runs = side_by_side.GenerationSideBySide(
        own.setup, own.prompts, own.batches, np.dtype(np.float64)
    )
    runs.go(lambda *_: None)
    for stage, (cache,) in enumerate(runs.run.caches):
        widths = [(layer, pool.shape[1]) for (layer, _), pool in cache.pools.items()]
        assert widths == [(f"block.{stage}", 6), (f"block.{stage}", 4)]


def with_segments(monkeypatch, change):
    right = trial.paged

    def wrong(*arguments):
        for batch in right(*arguments):
            yield type(batch)(
                tuple(map(change, batch.segments)), batch.block_tokens, batch.returned
            )

    monkeypatch.setattr(trial, "paged", wrong)


def test_a_block_that_two_requests_share_shows(monkeypatch):
    with_segments(monkeypatch, lambda each: each._replace(block_table=(0,)))
    result = pipesim.verify(served())
    assert result.verdict == "fail"
    assert "earlier tokens in the KV cache" in result.evidence


def test_a_window_that_is_one_token_short_shows(monkeypatch):
    monkeypatch.setattr(attention, "first_key", lambda op, first: max(0, first - op.window + 2))
    assert pipesim.verify(served("mistral")).verdict == "fail"


def test_the_blocks_behind_a_window_are_freed_and_a_read_of_them_shows(monkeypatch):
    keys = {"serving__requests": 1, "serving__output_tokens": 8, "runtime__framework": "sglang"}
    scenario = served("mistral", {"sliding_window": 3}, **keys)
    (last,) = trial.trial_for(prepare(pipesim.load(scenario))).batches[-1].segments
    assert (np.count_nonzero(last.block_table), np.count_nonzero(last.window_table)) == (16, 3)
    assert pipesim.verify(scenario).verdict == "pass"
    monkeypatch.setattr(attention, "first_key", lambda op, first: 0)
    assert pipesim.verify(scenario).verdict == "fail"


def test_a_batch_that_leaves_before_its_token_is_back_shows(monkeypatch):
    right = trial.replay.batches
    monkeypatch.setattr(
        trial.replay, "batches", lambda *given: [x._replace(returned=0) for x in right(*given)]
    )
    assert pipesim.verify(served()).cause == "tensor-not-sent"


@pytest.mark.parametrize(("shortfall", "verdict"), [(1e-13, "pass"), (1e-3, "fail")])
def test_only_a_near_tie_may_go_either_way(shortfall, verdict, monkeypatch):
    """Token 1 is all but token 0's twin in the reference, and just beats it in the pipeline."""

    def twins(*arguments):
        weights = initial_weights(*arguments)
        weights["norm.weight"][:] = 0
        weights["norm.weight"][0] = 1
        weights["head.weight"][:] = 0
        weights["head.weight"][:4, 0] = 1, 1 - shortfall, -1, shortfall - 1
        return weights

    def sample(self, batch, logits):
        right(self, batch, logits[:, np.arange(logits.shape[1]) ^ 1])

    def load(blueprint, weights):
        head = weights["head.weight"]
        return loaded(blueprint, weights | {"head.weight": head[np.arange(len(head)) ^ 1]})

    right, loaded = run.GenerationRun._sample, run.loaded_devices
    monkeypatch.setattr(side_by_side, "initial_weights", twins)
    if verdict == "pass":
        monkeypatch.setattr(run, "loaded_devices", load)
    else:
        monkeypatch.setattr(run.GenerationRun, "_sample", sample)
    result = pipesim.verify(served())
    assert result.verdict == verdict, result.evidence
    assert set(result.outputs["tokens"].ravel()) <= {1, 3}


def test_a_model_that_ignores_its_cache_earns_no_pass(monkeypatch):
    def deaf(*arguments):
        weights = initial_weights(*arguments)
        return {name: x * ("attention.output" not in name) for name, x in weights.items()}

    monkeypatch.setattr(side_by_side, "initial_weights", deaf)
    result = pipesim.verify(served())
    assert result.verdict == "inconclusive"
    assert "do not respond to earlier tokens" in result.message


def test_a_race_that_could_not_happen_earns_no_pass():
    scenario = served(
        serving__requests=1, serving__max_batch_tokens=9, runtime__send_buffer="freed"
    )
    result = pipesim.verify(scenario)
    assert result.verdict == "inconclusive"
    assert "two batches in flight" in result.message


def test_strength_plants_only_the_faults_of_serving():
    result = pipesim.verify(served(config={"tie_word_embeddings": True}), strength=True)
    assert [(each.switch, each.named) for each in result.strength] == [
        ("tie_init: independent", "tie-init-differs"),
        ("tie_init: unloaded", "tie-init-differs"),
        ("send_buffer: freed", "transfer-corrupted"),
    ]


@pytest.mark.parametrize(
    ("name", "evidence", "fix"),
    [
        ("served_head_not_loaded", "never loaded", "lm_head.weight"),
        ("chunk_overwrites_send", "still on its way", "isend_tensor_dict"),
    ],
)
def test_the_fix_is_in_the_engines_terms(name, evidence, fix):
    result = pipesim.verify(name)
    assert evidence in result.evidence
    assert fix in result.fix


@pytest.mark.parametrize("engine", ["vllm", "tensorrt-llm"])
def test_a_deep_miniature_mixes_prompts_with_decodes(engine):
    large = {"transformer": {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32}}
    keys = {"runtime__framework": engine, "parallel__pipeline": 4}
    result = pipesim.verify(served(model=large, **keys))
    assert result.miniature and result.verdict == "pass"
    assert "mixed batches" not in result.unexercised

"""What an estimate of serving says, against figures that are worked out here."""

import json

import numpy as np
import pytest
from family_kit import DECODERS, tiny_config
from serving_kit import ENGINES, LLAMA_8B, served_8b

import pipesim
from pipesim.hardware.device import find_device
from pipesim.serving.constants import ServingConstants
from pipesim.serving.scheduler import BatchSlot

TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


def serving(**keys):
    return pipesim.estimate(served_8b(**keys)).serving


def test_one_client_waits_about_as_long_as_the_weights_take_to_read():
    result = pipesim.estimate(served_8b(serving__concurrency=1))
    found, reading_s = result.serving, 15.0e9 / 3.35e12
    assert reading_s < found.tpot_s < 2 * reading_s
    assert found.output_tokens_per_s == pytest.approx(64 / (found.ttft_s + 63 * found.tpot_s))
    assert found.ttft_p99_s == pytest.approx(found.ttft_s)
    assert sum(each.time_s for each in result.by_op) == pytest.approx(found.tpot_s, rel=1e-3)
    assert found.stages[0].weights_bytes == 2 * result.parameters
    assert found.stages[0].peak_cache_bytes == pytest.approx(576 * TOKEN_BYTES)
    assert result.fits and result.peak_memory_bytes < 18e9


def test_a_pipeline_helps_many_requests_but_not_one():
    def rate(stages, **load):
        return serving(parallel__pipeline=stages, **load).output_tokens_per_s

    assert rate(4, serving__concurrency=1) < rate(1, serving__concurrency=1)
    assert 2 < rate(4, serving__requests=2000) / rate(1, serving__requests=2000) < 4


def test_the_last_stage_limits_and_a_balanced_split_relieves_it():
    keys = {"parallel__pipeline": 4, "serving__requests": 300, "serving__max_batch_tokens": 1024}
    even, balanced = serving(**keys), serving(pipeline__split="balanced", **keys)
    assert even.limiting_stage == 3
    assert balanced.output_tokens_per_s > even.output_tokens_per_s
    assert len(balanced.stages[3].layers) < len(even.stages[3].layers)


def decode_legs(engine, stages, requests, **keys):
    scenario = served_8b(runtime__framework=engine, parallel__pipeline=stages, **keys)
    slot = BatchSlot(1)
    slot.decodes = slot.tokens = slot.samples = slot.keys = requests
    return pipesim.estimate(scenario).deployment.times.legs(slot)[0]


@pytest.mark.parametrize(("engine", "grows"), [("sglang", False), ("tensorrt-llm", True)])
def test_every_stage_pays_for_a_host_loop_of_its_own(engine, grows):
    def host_s(stages):
        """All else is the same for a middle stage of four blocks."""
        keys = {"model__transformer__layers": 4 * stages, "hardware__link": "1e6 GB/s"}
        own, plain = (decode_legs(each, stages, 256, **keys)[1][1] for each in (engine, "vllm"))
        return own - plain

    assert host_s(4) > 256 * 5e-6
    assert (host_s(8) > 1.3 * host_s(4)) == grows


@pytest.mark.parametrize("engine", ENGINES)
def test_a_lone_request_waits_for_the_host_once_however_deep_the_pipeline(engine):
    two, eight = (
        serving(runtime__framework=engine, parallel__pipeline=stages, serving__requests=1).tpot_s
        for stages in (2, 8)
    )
    assert 0 < eight - two < 2e-4


def test_a_send_without_overlap_holds_both_of_its_ends():
    quick, slow = (
        np.array(decode_legs("tensorrt-llm", 4, 256, hardware__link=link))
        for link in ("1e6 GB/s", "1 GB/s")
    )
    _, busy_s, _, hops_s = (slow - quick).T
    assert busy_s / busy_s[0] == pytest.approx([1, 2, 2, 1])
    assert busy_s.sum() + hops_s.sum() == pytest.approx(3 * busy_s[0])


@pytest.mark.parametrize(
    ("device", "tokens"), [("v100", 4096), ("rtx-4090", 4096), ("h200", 8192), ("b200", 16384)]
)
def test_sglang_sizes_its_chunks_by_the_devices_memory(device, tokens):
    keys = {"hardware__device": device, "model__dtype": "fp16", "runtime__framework": "sglang"}
    assert pipesim.estimate(served_8b(**keys)).job.serving.max_batch_tokens == tokens


@pytest.mark.parametrize(
    ("engine", "split"),
    [("vllm", [7, 8, 8, 7]), ("sglang", [7, 7, 8, 8]), ("tensorrt-llm", [8, 8, 7, 7])],
)
def test_each_engine_has_its_own_split(engine, split):
    keys = {"runtime__framework": engine, "model__transformer__layers": 30}
    stages = serving(parallel__pipeline=4, **keys).stages
    assert [sum("block" in name for name in each.layers) for each in stages] == split


def test_a_tied_head_is_held_by_both_ends():
    tied = {"model__transformer__tied": True}
    (whole,), halves = serving(**tied).stages, serving(parallel__pipeline=2, **tied).stages
    assert sum(each.weights_bytes for each in halves) - whole.weights_bytes == 128256 * 4096 * 2


def test_narrow_weights_and_a_narrow_cache():
    b200, matrices = {"hardware__device": "b200"}, 32 * 4096 * (3 * 14336 + 2 * 4096 + 2 * 1024)
    wide = serving(**b200)
    for dtype, size in (("fp8", 1), ("fp4", 0.5625)):
        narrow = serving(model__matmul_dtype=dtype, **b200)
        assert wide.stages[0].weights_bytes - narrow.stages[0].weights_bytes == matrices * (
            2 - size
        )
        assert narrow.tpot_s < wide.tpot_s
    assert serving(
        serving__kv_dtype="fp8", **b200
    ).cache_tokens / wide.cache_tokens == pytest.approx(2, 1e-3)


def test_a_window_bounds_the_cache_and_its_reading():
    def long(window):
        sizes = LLAMA_8B | {"family": "mistral", "window": window}
        return serving(model__transformer=sizes, serving__prompt_tokens=32000, serving__requests=1)

    full, local = long(65536), long(1024)
    assert local.stages[0].peak_cache_bytes == pytest.approx(1040 * TOKEN_BYTES)
    assert 0.9 < (full.tpot_s - local.tpot_s) / (31000 * TOKEN_BYTES / 3.35e12) < 1.4


def test_a_latent_cache_is_small_and_on_every_tensor_rank():
    model = {"huggingface": {"model_type": "deepseek_v3"}, "dtype": "bf16", "matmul_dtype": "fp8"}
    result = pipesim.estimate(served_8b(model=model, hardware__device="h200", parallel__tensor=8))
    (stage,) = result.serving.stages
    assert stage.cache_bytes / result.serving.cache_tokens == pytest.approx(61 * 576 * 2, 1e-3)
    assert stage.weights_bytes == pytest.approx(result.parameters / 8, rel=0.05)


def test_a_small_batch_reads_only_the_experts_that_it_chose():
    def tpot_s(clients):
        model = {"huggingface": {"model_type": "mixtral"}, "dtype": "bf16"}
        keys = {"serving__concurrency": clients, "serving__prompt_tokens": 8}
        return serving(model=model, parallel__tensor=2, **keys).tpot_s

    assert 2 < tpot_s(32) / tpot_s(1) < 4


def test_a_devices_own_memory_efficiency_sets_the_pace_of_decoding():
    usual = pipesim.estimate(served_8b(serving__requests=1))
    half = usual.deployment.costs.cluster.devices[0].tuning.memory_efficiency / 2
    device = {"preset": "h100-sxm", "tuning": {"memory_efficiency": half}}
    slowdown = serving(hardware__device=device, serving__requests=1).tpot_s / usual.serving.tpot_s
    assert 1.7 < slowdown < 2


def test_an_unmeasured_device_has_the_constants_of_its_architecture():
    def constants(name):
        return ServingConstants.of("vllm", find_device(name, "hardware.device"))

    assert constants("b300") == constants("b200") != constants("h100-sxm") == constants("h200")


def test_only_what_was_measured_counts_as_validated_and_the_rest_has_a_wider_range():
    def trust(**keys):
        on_pcie = {"hardware__device": "rtx-pro-6000", "runtime__framework": "tensorrt-llm"}
        result = pipesim.estimate(served_8b(**on_pcie | keys))
        low_s, high_s = result.step_time_range_s
        assert low_s < result.step_time_s < high_s
        return result.validation[0].validated, high_s / low_s

    is_validated, width = trust(parallel__pipeline=2)
    assert is_validated
    for keys in ({"parallel__pipeline": 4}, {"parallel__tensor": 2}, {"hardware__device": "l40s"}):
        is_validated, own_width = trust(**keys)
        assert not is_validated and own_width > width


def test_a_slow_link_limits():
    keys = {"parallel__pipeline": 2, "serving__output_tokens": 1}
    slow = serving(hardware__link="100 MB/s", **keys)
    assert slow.duration_s > 40 * 512 * 2 * 4096 * 2 / 100e6 > 5 * serving(**keys).duration_s
    assert slow.tpot_s is None


@pytest.mark.parametrize("family", DECODERS)
def test_every_family_serves(family):
    lengths = {"prompt_tokens": 6, "output_tokens": 4, "requests": 3}
    model = {"huggingface": tiny_config(family)}
    found = serving(model=model, serving=lengths, parallel={"pipeline": 2, "tensor": 2})
    assert found.tpot_s > 0 and found.stages[0].peak_cache_bytes > 0


def test_only_an_engine_that_reserves_nothing_preempts():
    keys = {"serving__output_tokens": 3000, "serving__requests": 200, "serving__prompt_tokens": 64}
    found = [serving(runtime__framework=engine, **keys).preemptions > 0 for engine in ENGINES]
    assert found == [True, False, False]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"serving__prompt_tokens": 1_000_000}, "can never fit"),
        ({"model__transformer__layers": 320}, "no room for a KV cache"),
    ],
)
def test_what_cannot_fit_is_said(keys, words):
    result = pipesim.estimate(served_8b(**keys))
    assert result.fits is False and words in result.overflow.message
    assert result.overflow.peak_bytes > result.overflow.capacity_bytes
    assert json.loads(result.to_json())["serving"]["output_tokens_per_s"] is None


@pytest.mark.parametrize("requests", [3, 400])
def test_a_rate_is_sustained_up_to_what_a_flood_gets(requests):
    limit = {"serving__max_batch_requests": 32}
    most = serving(serving__requests=2000, **limit).requests_per_s
    for share in (0.01, 0.8, 1.2):
        keys = {"serving__rate": share * most, "serving__requests": requests}
        result = pipesim.estimate(served_8b(**keys, **limit))
        assert result.serving.sustained == (share < 1)
        assert any("cannot be sustained" in each for each in result.warnings) == (share > 1)


def test_a_rate_that_only_even_batches_could_answer_is_not_sustained():
    keys = {"parallel__pipeline": 4, "serving__length_spread": 0.3, "serving__output_tokens": 16}
    keys |= {"serving__max_batch_requests": 64, "serving__max_batch_tokens": 4096}
    rate = 0.85 * serving(serving__requests=2048, **keys).requests_per_s
    short, longer, longest = (
        serving(serving__rate=rate, serving__requests=count, **keys) for count in (20, 1000, 3000)
    )
    assert longest.ttft_s > 1.5 * longer.ttft_s
    assert short.sustained is longest.sustained is False
    assert short.max_requests_per_s == pytest.approx(longest.requests_per_s, rel=0.1)


def test_a_count_of_devices_settles_the_pipeline():
    assert len(serving(hardware__count=4, parallel__tensor=2).stages) == 2


def test_prompts_from_a_file(tmp_path):
    np.save(path := tmp_path / "prompts.npy", np.ones((5, 7), int))
    result = pipesim.estimate(served_8b(batch={"data": path}, serving={"output_tokens": 2}))
    assert [row["prompt_tokens"] for row in result.records("requests")] == [7] * 5


@pytest.mark.parametrize("engine", [*ENGINES, "generic"])
def test_the_scenario_of_a_result_loads_again(engine):
    keys = {"parallel__pipeline": 3, "serving__rate": 1, "serving__length_spread": 0.5}
    result = pipesim.estimate(served_8b(runtime__framework=engine, **keys))
    for stated in (result.scenario, result.scenario.stated(), result.to_dict()["scenario"]):
        assert pipesim.estimate(stated).serving == result.serving


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("batch.seq", 128),
        ("batch.micro_batch_size", 4),
        ("pipeline.schedule", "gpipe"),
        ("pipeline.split", "memory"),
        ("parallel.data", 2),
        ("hardware.count", 2),
        ("parallel.context", 2),
        ("runtime.framework", "megatron"),
        ("variation.jitter", 0.1),
        ("expect.mfu", "> 1%"),
        ("serving.prompt_tokens", None),
        ("serving.requests", 10**7),
    ],
)
def test_a_key_that_cannot_apply_is_refused_by_name(key, value):
    with pytest.raises(pipesim.ScenarioError) as caught:
        pipesim.estimate(pipesim.load(served_8b(parallel__pipeline=1), {key: value}))
    assert caught.value.key == key


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"training": {"optimizer": "adamw"}}, "takes the place of `training`"),
        ({"serving__max_batch_tokens": 1, "serving__requests": 10**5}, "past the limit"),
        ({"serving__rate": 1, "serving__concurrency": 2}, "two kinds of load"),
        ({"model": {"costs": {"forward": 1}}}, "language model"),
        (
            {"model": {"huggingface": {"model_type": "bert"}}, "serving__prompt_tokens": 8},
            "encoder",
        ),
        (
            {"model": {"huggingface": {"model_type": "gpt2"}}, "serving__output_tokens": 600},
            "1024 pos",
        ),
    ],
)
def test_a_scenario_that_cannot_serve(keys, words):
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.estimate(served_8b(**keys))


def test_what_needs_serving_and_what_cannot_have_it():
    with pytest.raises(pipesim.ScenarioError, match="no `serving` section"):
        pipesim.estimate(pipesim.load("gpt3_175b", {"expect.ttft_s": "< 1 s"}))
    with pytest.raises(pipesim.ScenarioError, match="cannot be exported"):
        pipesim.export(served_8b(), "megatron")

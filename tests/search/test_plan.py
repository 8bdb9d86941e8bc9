import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim import ScenarioError
from pipesim.cli import main
from pipesim.search.plan import split_search

LLAMA = pipesim.load("plan_llama").stated()
FOUR_STAGES = with_keys(
    LLAMA, hardware={"device": "h100-sxm"}, parallel={"pipeline": 4}, batch__micro_batch_size=1
)
FOUR_STAGES = with_keys(FOUR_STAGES, batch__global_size=16)
GPT2 = {
    "model": {"transformer": {"family": "gpt2", "layers": 6, "hidden": 2048, "heads": 16}},
    "batch": {"global_size": 8, "micro_batch_size": 1, "seq": 1024},
    "hardware": {"device": "a100-80gb", "count": 2},
    "parallel": {"pipeline": 2},
    "training": {"recompute": "none"},
}


@pytest.fixture(scope="module")
def four_stages():
    return pipesim.plan(FOUR_STAGES)


def test_llama_3_gives_its_last_stage_fewer_blocks(four_stages):
    (split,) = (plan.split for plan in four_stages.plans if plan.schedule == "1f1b")
    assert split[-1] < min(split[:-1])
    best = four_stages.plans[0]
    assert best.split[-1] < 32 / len(best.split)
    assert best.speedup > 1


def test_gains_add_up_to_the_lead_over_even_1f1b(four_stages):
    baseline = four_stages.baseline
    plain = with_keys(FOUR_STAGES, training__recompute=baseline.recompute)
    assert baseline.step_time_s == pipesim.estimate(plain).step_time_s
    for plan in four_stages.plans:
        saved_s = sum(gain.saved_s for gain in plan.gains)
        assert saved_s == pytest.approx(baseline.step_time_s - plan.step_time_s)
        assert plan.gains[-1].change == "the uneven split"


def test_the_effort_accounts_for_every_candidate(four_stages):
    effort = four_stages.effort
    assert effort.pruned + effort.simulated + effort.passed_over == effort.candidates
    assert 0 < effort.simulated <= effort.simulations < effort.candidates
    assert four_stages.lower_bound_s <= four_stages.plans[0].step_time_s


@pytest.mark.parametrize("name", ["plan.yaml", "plan.json"])
def test_a_written_plan_gives_the_same_step_time_from_any_folder(tmp_path, monkeypatch, name):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "device.yaml").write_text("{preset: a100-80gb}")
    (tmp_path / "s.json").write_text(json.dumps(tiny_lm(hardware__device="device.yaml")))
    monkeypatch.chdir(tmp_path)
    ran = CliRunner().invoke(main, ["plan", "s.json", "--json", "-o", f"elsewhere/{name}"])
    record = json.loads(ran.stdout)
    assert (ran.exit_code, record["parity"]["verdict"]) == (0, "pass")
    monkeypatch.chdir("elsewhere")
    assert pipesim.estimate(name).step_time_s == record["plans"][0]["step_time_s"]
    assert isinstance(pipesim.load(name).pipeline.split, list)
    for plan in record["plans"]:
        assert pipesim.estimate(plan["scenario"]).step_time_s == plan["step_time_s"]


def test_plans_really_differ_and_come_best_first():
    plans = pipesim.plan(GPT2, top=5).plans
    assert len({plan.schedule for plan in plans}) == 5
    times_s = [plan.step_time_s for plan in plans]
    assert times_s == sorted(times_s)


@pytest.mark.parametrize(
    "stated",
    [
        {"pipeline__split": [1, 5]},
        {"pipeline__split": [1, 1, 2, 2]},
        {"pipeline__schedule": "gpipe", "pipeline__chunks": 1},
        {"pipeline__placement": [0, 1, 0], "training__recompute": "full"},
        {"pipeline__schedule": "auto", "pipeline__max_in_flight": 2, "pipeline__chunks": 1},
        {"pipeline__schedule": [["0F0", "0B0"], ["1F0", "1B0"]], "batch__global_size": 1},
        {"pipeline__stages": [{"layers": ["embed"]}, {"layers": ["block.0..5", "norm", "head"]}]},
        {"parallel__pipeline": 1, "parallel__zero": 3, "parallel__tensor": 1},
        {"parallel": {}, "hardware__device": ["h100-sxm", "a100-80gb"]},
    ],
    ids=lambda stated: " ".join(stated),
)
def test_what_is_stated_stays(stated):
    scenario = with_keys(GPT2, **{"batch__global_size": 2} | stated)
    given = pipesim.load(scenario).stated()
    for plan in pipesim.plan(scenario, top=2).plans:
        planned = plan.scenario.stated()
        for section in ("batch", "hardware", "parallel", "pipeline", "training"):
            assert planned[section] | given.get(section, {}) == planned[section]
        assert pipesim.estimate(planned).step_time_s == plan.step_time_s


def test_a_stated_rule_for_the_split_stays_but_is_written_out():
    scenario = with_keys(GPT2, pipeline={"split": "even", "schedule": "1f1b", "chunks": 1})
    assert pipesim.plan(scenario).plans[0].scenario.pipeline.split == [3, 3]


def test_a_packing_by_memory_stays():
    packed, (best, *_) = pipesim.estimate("recsys"), pipesim.plan("recsys").plans
    assert [each.layers for each in best.estimate.stages] == [each.layers for each in packed.stages]
    assert pipesim.estimate(best.scenario.stated()).step_time_s <= packed.step_time_s


def test_an_onnx_model_is_planned_for_inference(tmp_path):
    onnx_kit = pytest.importorskip("onnx_kit")
    nodes = " ".join(f"x{index + 1} = MatMul(x{index}, w{index})" for index in range(6))
    widths = [1024, 1024, 16, 16, 16, 16, 16]
    weights = {f"w{index}": onnx_kit.random(*widths[index : index + 2]) for index in range(6)}
    text = f"(float[N, 1024] x0) => (float[N, 16] x6) {{ {nodes} }}"
    path = onnx_kit.write_model(tmp_path, text, **weights)
    scenario = onnx_kit.scenario_for(path, batch={"global_size": 8}, pipeline__schedule="1f1b")
    result = pipesim.plan(scenario, verify=True)
    layouts = (
        pipesim.load(scenario, {"batch.micro_batch_size": size, "pipeline.split": [cut, 6 - cut]})
        for size in (1, 2, 4, 8)
        for cut in range(1, 6)
    )
    best_s = min(pipesim.estimate(layout).step_time_s for layout in layouts)
    assert result.plans[0].step_time_s == pytest.approx(best_s)
    assert (result.optimal, result.parity.verdict) == (True, "pass")


def test_a_faster_device_gets_more_blocks():
    keys = {"pipeline": {"schedule": "1f1b", "chunks": 1}, "model__transformer__vocab": 512}
    keys |= {"model__transformer__hidden": 4096}  # wide enough not to wait for the host
    scenario = with_keys(GPT2, **keys, hardware__device=["a100-80gb", "b200"], model__dtype="bf16")
    first, last = pipesim.plan(scenario).plans[0].split
    assert first < last


def test_a_slow_network_brings_a_tie_onto_one_device():
    hardware = GPT2["hardware"] | {"devices_per_node": 1, "network": "10 Gb/s"}
    best = pipesim.plan(with_keys(GPT2, hardware=hardware)).plans[0]
    assert best.placement[0] == best.placement[-1]
    assert any("the tie on one device" in gain.change for gain in best.gains)


@pytest.mark.parametrize(
    ("schedule", "advice"), [("gpipe", "all-reduce"), ("zb-v", "scale_grads=False")]
)
def test_pytorch_is_told_what_to_add_for_a_tie(schedule, advice):
    scenario = tiny_lm(runtime__framework="pytorch", pipeline__schedule=schedule)
    assert pipesim.verify(scenario).verdict == "fail"
    result = pipesim.plan(scenario, verify=True)
    assert advice in result.plans[0].requires[0]
    assert result.parity.verdict == "pass"


def test_a_plan_that_mends_a_fault_no_longer_expects_it():
    assert CliRunner().invoke(main, ["plan", "pytorch_tie_trap"]).exit_code == 0


def test_a_stated_fault_stays_and_is_named():
    result = pipesim.plan(
        tiny_lm(runtime__tie_gradient="none", pipeline__split=[2, 2]), verify=True
    )
    assert "runtime.tie_gradient" in result.plans[0].requires[-1]
    assert result.parity.verdict == "fail"


@pytest.mark.parametrize("framework", ["megatron", "deepspeed", "paddle", "poptorch"])
def test_a_framework_can_run_every_plan(framework):
    ipus = {"hardware__device": {"preset": "ipu-gc200", "memory": "80 GiB"}}
    keys = ipus if framework == "poptorch" else {}
    result = pipesim.plan(with_keys(GPT2, runtime__framework=framework, **keys), top=10)
    assert result.plans
    for plan in result.plans:
        assert not [each for each in pipesim.estimate(plan.scenario).warnings if "refuse" in each]


def test_profiled_costs_get_their_best_schedule():
    scenario = unit_costs(4, 8, pipeline={})
    result = pipesim.plan(scenario, verify=True)
    assert result.baseline.step_time_s == 3 * (8 + 3)
    assert result.plans[0].step_time_s <= 3 * 8 + 3  # ZB-H1's closed form
    assert result.plans[0].fits is result.parity is None


def test_nothing_fits():
    scenario = with_keys(
        LLAMA, hardware__count=1, batch__global_size=12, hardware__device="a100-40gb"
    )
    result = pipesim.plan(scenario)
    shortfall = result.shortfall
    assert result.plans == []
    (device,) = pipesim.estimate(shortfall.closest.scenario).devices
    assert shortfall.excess_bytes == device.peak_memory_bytes - device.capacity_bytes > 0
    fits = [
        bool(pipesim.plan(with_keys(scenario, hardware__count=count), top=1).plans)
        for count in (shortfall.fewest_devices - 1, shortfall.fewest_devices)
    ]
    assert fits == [False, True]


def test_the_command_fails_and_writes_nothing_when_nothing_fits(tmp_path):
    arguments = ["plan", "plan_llama", "--set", "hardware.count=1", "--set", "batch.global_size=2"]
    ran = CliRunner().invoke(main, [*arguments, "-o", tmp_path / "plan.yaml"])
    assert ran.exit_code == 1
    assert "NOTHING FITS" in ran.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "key", "message"),
    [
        ({"hardware__count": 1}, "hardware.count", "fewer than the stated degrees"),
        ({"batch__micro_batch_size": 3}, "batch.global_size", "does not divide"),
        ({"batch": {"seq": 8}}, "batch", "needs `global_size`"),
        ({"pipeline__split": [1, 1]}, "pipeline.split", "adds up to 2"),
        ({"variation__jitter": 0.1}, "variation.jitter", "Plan without it"),
        ({"parallel__pipeline": 9, "hardware__count": 9}, "parallel.pipeline", "9 stages"),
        ({"parallel__tensor": 3, "hardware__count": 6}, "parallel.tensor", "heads"),
        (
            {"runtime__framework": "megatron", "pipeline__schedule": "zb-v"},
            "runtime.framework",
            "no zb-v",
        ),
    ],
)
def test_an_empty_space_is_refused_with_its_reason(keys, key, message):
    with pytest.raises(ScenarioError, match=message) as raised:
        pipesim.plan(with_keys(GPT2, **keys))
    assert raised.value.key == key


def test_the_result_does_not_depend_on_the_workers():
    with ThreadPoolExecutor(3) as executor:
        spread = pipesim.plan(GPT2, workers=executor)
    assert spread.to_json() == pipesim.plan(GPT2, workers=1).to_json()


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved-1f1b", "zb-v"])
def test_the_local_search_comes_within_a_percent_of_the_optimum(monkeypatch, schedule):
    keys = {"model__transformer__layers": 20, "runtime": {}, "training__recompute": "none"}
    chunks = 1 if schedule == "1f1b" else 2
    scenario = with_keys(FOUR_STAGES, **keys, pipeline={"schedule": schedule, "chunks": chunks})
    monkeypatch.setattr(split_search, "_MOST_LISTED", 10**6)
    exact = pipesim.plan(scenario, top=1, workers=1)
    monkeypatch.setattr(split_search, "_MOST_LISTED", 0)
    local = pipesim.plan(scenario, top=1, workers=1)
    assert exact.optimal
    assert local.lower_bound_s <= exact.plans[0].step_time_s * (1 + 1e-9)
    assert local.plans[0].step_time_s <= 1.01 * exact.plans[0].step_time_s


@pytest.mark.slow
def test_what_overflows_only_in_the_update_is_ruled_out_unsimulated():
    sizes = {"layers": 80, "hidden": 8192, "heads": 64, "ffn": 28672}
    scenario = with_keys(
        LLAMA,
        model__transformer=LLAMA["model"]["transformer"] | sizes,
        hardware__device="a100-80gb",
        runtime__framework="deepspeed",
    )
    result = pipesim.plan(scenario)
    assert result.shortfall.fewest_devices > 16
    assert result.effort.simulations == 0

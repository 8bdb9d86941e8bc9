"""What a newcomer reads first: the answers, `expect`, and advice that can be pasted."""

import json
import re
import shlex
from functools import cache

import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim.cli import main
from pipesim.scenario.loading import bundled_scenarios
from pipesim.scenario.units import format_bytes, format_seconds

QUICK = (
    *("first_rank_overflows_memory", "plan_llama", "profiled_costs", "qwen3_lora", "recsys"),
    *("serve_llama", "tie_averaged", "untagged_messages", "weight_sharing"),
)
MARKS = {"gpt2_pretrained": pytest.mark.hub} | dict.fromkeys(QUICK, ())
DEADLOCKED = "ties_in_different_orders"
BUNDLED = [
    pytest.param(name, marks=MARKS.get(name, pytest.mark.slow))
    for name in bundled_scenarios()
    if name != DEADLOCKED
]
PRIVATE = re.compile(r"Verdict|basis|[uU]nexercised|\b\d+[FBIW]\d+\b|reduce_(tie|data)|Try more")
LLAMA = tiny_lm(
    model__transformer={"family": "llama", "layers": 8, "hidden": 2048, "heads": 16},
    model__dtype="bf16",
    batch={"batches_per_step": 4, "seq": 2048},
    parallel__pipeline=4,
)


def shown(*arguments):
    return CliRunner().invoke(main, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)


@cache
def run_text(name):
    return shown("run", name).stdout


def facts(text):
    """Each label with its text, unwrapped."""
    return re.findall(r"^([A-Z].{10}) (.*)", re.sub(r"\n {12}", " ", text), re.MULTILINE)


def said(text, label):
    return [words for found, words in facts(text) if found.strip() == label]


@pytest.fixture
def as_file(tmp_path):
    def write(scenario):
        (tmp_path / "s.json").write_text(json.dumps(scenario))
        return str(tmp_path / "s.json")

    return write


@pytest.mark.parametrize("name", BUNDLED)
def test_a_run_opens_with_the_answers_and_fits_a_terminal(name):
    text, scenario = run_text(name), pipesim.load(name)
    labels = [label.strip() for label, _ in facts(text)]
    assert text.startswith("Parity")
    assert labels[1:3] == ["Throughput" if scenario.serving else "Step time", "Memory"]
    assert (labels[3] == "Expect") == bool(scenario.expect.given()) == ("Expect" in labels)
    assert "likely" in facts(text)[1][1]
    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) <= 80
    assert not PRIVATE.search(text)


def assert_advice_holds(source, text):
    """Pastes each `Try` into the command. Gives how many there were."""
    for words in said(text, "Try"):
        gain, paste = words.split(": ", 1)
        command = "verify" if "parity" in gain else "estimate"
        after = json.loads(shown(command, source, "--json", *shlex.split(paste)).stdout)
        if command == "verify":
            assert after["verdict"] == "pass"
        elif serving := after["serving"]:
            assert f"{serving['output_tokens_per_s']:,.0f} output tokens/s" in gain
        else:
            assert after["fits"] is not False
            assert f"{format_seconds(after['step_time_s'])} a step" in gain
    return len(said(text, "Try"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLED)
def test_all_advice_on_a_bundled_scenario_gains_what_it_says(name):
    assert_advice_holds(name, run_text(name))


@pytest.mark.parametrize(
    "name", ["profiled_costs", "qwen3_lora", "plan_llama", "tie_averaged", "untagged_messages"]
)
def test_advice_can_be_pasted(name):
    assert assert_advice_holds(name, run_text(name))


def test_advice_is_simulated_on_the_file_as_written(as_file):
    """Its schedule settles `chunks`, which must not stick to the next schedule."""
    file = as_file(with_keys(LLAMA, runtime__framework="megatron", model__transformer__vocab=512))
    text = shown("estimate", file).stdout
    assert "--set pipeline.schedule=interleaved-1f1b" in text
    assert assert_advice_holds(file, text)


def test_a_list_in_advice_is_quoted_for_a_shell(as_file):
    keys = {"parallel": {"data": 16, "zero": 1}, "hardware__network": "100 Gb/s"}
    file = as_file(with_keys(LLAMA, runtime__framework="megatron", **keys))
    text = shown("estimate", file).stdout
    assert "--set 'runtime.overlap=[data]'" in text
    assert assert_advice_holds(file, text)


def test_serving_that_does_not_fit_gets_simulated_advice(as_file):
    scenario = pipesim.load("serve_llama").stated()
    file = as_file(with_keys(scenario, parallel={}, hardware__count=1, serving__requests=8))
    assert assert_advice_holds(file, shown("estimate", file).stdout)


def test_no_advice_brings_a_fault_with_it(as_file):
    """Under PyTorch, a V would scale the gradient of a tie within one rank twice."""
    keys = {"runtime__framework": "pytorch", "runtime__tie_gradient": "sum"}
    scenario = tiny_lm(
        model__transformer__layers=4,
        model__transformer__vocab=2000,
        hardware__link="1 MB/s",
        **keys,
    )
    text = shown("estimate", as_file(scenario)).stdout
    assert "tied copies" in said(text, "Bottleneck")[0]
    assert not pipesim.verify(with_keys(scenario, pipeline__schedule="zb-v"))
    assert "zb-v" not in text
    assert "zb-v" in shown("estimate", as_file(with_keys(scenario, runtime={}))).stdout


def test_a_foretold_failure_is_still_a_failure():
    text = run_text("tie_averaged")
    assert said(text, "Parity")[0].startswith("FAIL")
    assert said(text, "Expect")[0].startswith("met, the scenario expects parity fail")
    mended = shown("run", "tie_averaged", "--set", "runtime.tie_gradient=sum")
    assert mended.exit_code == 1
    assert said(mended.stdout, "Parity")[0].startswith("PASS")
    assert said(mended.stdout, "Expect")[0].startswith("NOT MET, expected parity fail, found pass")


def test_without_expect_a_failure_has_no_such_line_and_still_exits_with_1(as_file):
    result = shown("run", as_file(tiny_lm(runtime__tie_gradient="none")))
    assert result.exit_code == 1
    assert "xpect" not in result.stdout


def test_a_run_that_is_wrong_and_overflows_says_both(as_file):
    keys = {"batch__micro_batch_size": 64, "runtime__framework": "pytorch"}
    file = as_file(with_keys(LLAMA, model__transformer__tied=True, **keys))
    text = shown("run", file, "--set", "hardware.device=rtx-4090").stdout
    assert said(text, "Parity")[0].startswith("FAIL")
    assert said(text, "Memory")[0].startswith("DOES NOT FIT")
    assert said(text, "Cause") and said(text, "Overflow")


def test_changes_are_combined_where_none_fits_alone(as_file):
    """PyTorch keeps every micro-batch's logits, so smaller micro-batches alone do not help."""
    keys = {"batch": {"micro_batch_size": 63, "batches_per_step": 8, "seq": 2048}}
    keys |= {"model__transformer__vocab": 50_000, "hardware__device": "rtx-4090"}
    file = as_file(with_keys(LLAMA, runtime__framework="pytorch", **keys))
    text = shown("estimate", file).stdout
    first = said(text, "Try")[0]
    assert "return_outputs=false" in first and "micro_batch_size=" in first
    assert "devices" not in first
    assert assert_advice_holds(file, text)


def test_advice_to_grow_counts_the_devices_and_keeps_parity():
    keys = {"parallel": {}, "runtime": {"framework": "pytorch"}, "training__optimizer": "adamw"}
    keys |= {"model__transformer__layers": 64, "model__transformer__tied": True}
    scenario = with_keys(LLAMA, hardware__device="rtx-4090", batch__seq=128, **keys)
    remedy = pipesim.estimate(scenario).overflow.remedies[0]
    assert remedy.speed.endswith(f"on {remedy.changes['parallel.pipeline']} devices")
    assert remedy.changes["runtime.tie_gradient"] == "sum"
    assert pipesim.estimate(pipesim.load(scenario, remedy.changes)).fits


def test_a_short_timeline_keeps_the_devices_that_overflow():
    text = run_text("first_rank_overflows_memory")
    assert re.findall(r"^ +(\d) .* ! ", text, re.MULTILINE) == ["0", "1"]


def test_devices_that_wait_for_kernel_launches_get_larger_micro_batches(as_file):
    file = as_file(tiny_lm(batch__batches_per_step=16))
    text = shown("estimate", file).stdout
    assert "--set batch.micro_batch_size=4" in said(text, "Try")[0]
    assert assert_advice_holds(file, text)


def test_a_rate_that_is_not_sustained_gets_other_degrees(as_file):
    keys = {"parallel": {"pipeline": 4, "tensor": 2}, "serving__rate": 30, "serving__requests": 200}
    file = as_file(with_keys(pipesim.load("serve_llama").stated(), **keys))
    text = shown("estimate", file).stdout
    assert said(text, "Rate")[0].startswith("NOT SUSTAINED")
    assert assert_advice_holds(file, text)


@pytest.mark.parametrize("command", ["run", "estimate", "verify"])
def test_a_deadlock_is_an_answer_with_a_way_out(command):
    result = shown(command, DEADLOCKED, "--set", "expect={fits: true}")
    assert (result.exit_code, result.stderr) == (1, "")
    assert result.stdout.startswith("Schedule    DEADLOCKS")
    assert said(result.stdout, "Expect")[0].startswith("NOT MET")
    paste = shlex.split(said(result.stdout, "Try")[0].split(": ")[1])
    assert shown(command, DEADLOCKED, "--set", "expect={}", *paste).exit_code == 0
    assert shown(command, DEADLOCKED, "--json").stdout == ""


def test_measured_figures_stand_beside_the_estimates(as_file):
    own = pipesim.estimate(tiny_lm())
    real = {"step_time_s": own.step_time_s / 2, "peak_memory_bytes": 2 * own.peak_memory_bytes}
    text = shown("estimate", as_file(tiny_lm(measured=real))).stdout
    time, peak = format_seconds(real["step_time_s"]), format_bytes(real["peak_memory_bytes"])
    assert said(text, "Step time")[0].endswith(f"measured {time} (estimate +100.0%)")
    assert said(text, "Memory")[0].endswith(f"measured {peak} (estimate -50.0%)")


def test_a_close_fit_says_so():
    assert said(run_text("recsys"), "Memory")[0].startswith("fits closely")


def test_a_short_timeline_keeps_the_slow_device(as_file):
    file = as_file(unit_costs(64, 64, variation__slow_devices={"37": 2}))
    text = shown("run", file).stdout
    rows = [int(rank) for rank in re.findall(r"^ +(\d+) \S+ +\d+%$", text, re.MULTILINE)]
    assert len(text.splitlines()) == 24
    assert {0, 37, 63} <= set(rows)
    assert f"{64 - len(rows)} more devices" in text


@pytest.mark.parametrize("name", ["tie_averaged", "serve_llama"])
def test_verbose_has_the_rest(name):
    run, text = pipesim.run(name), shown("run", name, "--verbose").stdout
    assert said(text, "Note") == run.estimate.notes + run.parity.notes
    assert all(cause in said(text, "Not tested")[0] for cause in run.parity.unexercised)
    assert all(check.phase in text for check in run.parity.checks)
    assert not PRIVATE.search(text)


@pytest.mark.parametrize("name", ["weight_sharing", "recsys", "serve_llama"])
def test_inference_lists_no_training_faults(name):
    assert set(pipesim.verify(name).unexercised) <= {"tie-init-differs"}


def test_each_of_several_files_is_named_and_a_deadlock_is_in_words():
    result = shown("run", DEADLOCKED, "profiled_costs")
    assert result.exit_code == 0
    assert result.output.startswith(f"== {DEADLOCKED}\nSchedule    DEADLOCKS")
    assert "device 0 waits in the gradient sum of tied weight outer" in result.output
    assert "\n== profiled_costs\nParity" in result.output


def test_a_plan_opens_with_its_answers(as_file):
    text = shown("plan", as_file(tiny_lm(hardware__count=2)), "--workers", "1").stdout
    assert [label.strip() for label, _ in facts(text)[:4]] == [
        "Parity",
        "Step time",
        "Memory",
        "Best",
    ]


def test_a_sweep_keeps_each_point_on_one_line():
    vary = ("--vary", "parallel.zero=0,1", "--vary", "batch.micro_batch_size=1,2")
    text = shown("sweep", "plan_llama", *vary).stdout
    assert text.startswith("Highest throughput") and "zero=1" in text.splitlines()[0]
    assert "samples/s" not in text and text.count("tokens/s") == 2
    assert (
        len(re.findall(r"^[01] +[12] +[\d.]+ s .* GiB +(ok|DOES NOT FIT)$", text, re.MULTILINE))
        == 4
    )


def test_a_sweep_s_expect_line_agrees_with_its_exit_status(as_file):
    file = as_file(tiny_lm(expect={"fits": True}))
    result = shown("sweep", file, "--vary", "parallel.pipeline=2,99")
    assert result.exit_code == 0
    assert re.search(r"^Expect +met, at every point that ran$", result.stdout, re.MULTILINE)


def test_time_by_operator_breaks_no_name(as_file):
    scenario = with_keys(LLAMA, model__transformer__family="gpt2")
    text = shown("estimate", as_file(scenario), "--by-op").stdout
    assert all(each.name in text for each in pipesim.estimate(scenario).by_op)


def test_a_serving_sweep_breaks_no_word(as_file):
    file = as_file(with_keys(pipesim.load("serve_llama").stated(), serving__requests=8))
    vary = ("--vary", "runtime.framework=vllm,tensorrt-llm", "--vary", "serving.memory_share=.1,.9")
    text = shown("sweep", file, *vary).stdout
    assert re.search(r"^vllm +0.1 +DOES NOT FIT$", text, re.MULTILINE)
    assert re.search(r"^tensorrt-llm +0.9 .* ms +ok$", text, re.MULTILINE)

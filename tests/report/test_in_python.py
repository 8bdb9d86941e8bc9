"""Results print briefly, and an argument of the wrong type is named."""

import inspect
import pickle

import numpy as np
import pytest
from scenario_kit import tiny_lm, unit_costs

import pipesim
from pipesim.report.terminal.listing import listing

RESULTS = {
    "run": lambda: pipesim.run("tie_averaged"),
    "estimate": lambda: pipesim.estimate(unit_costs(64, 64)),
    "verify": lambda: pipesim.verify("weight_sharing"),
    "serving": lambda: pipesim.estimate("serve_llama"),
    "plan": lambda: pipesim.plan(unit_costs(4, 8), workers=1),
    "one plan": lambda: pipesim.plan(unit_costs(4, 8), workers=1).plans[0],
    "sweep": lambda: pipesim.sweep(unit_costs(2, 2), {"batch.batches_per_step": range(1, 30)}),
    "load": lambda: pipesim.load("recsys"),
    "init": lambda: pipesim.init("recsys"),
    "calibrate": lambda: pipesim.calibrate(runs=[tiny_lm(measured={"step_time_s": 0.03})]),
    "list": listing,
}
REQUIRED = {
    "source": "profiled_costs",
    "command": ["true"],
    "reference": "true",
    "ranks": "rank0.npz",
    "files": "job.sh",
    "model": "recsys",
    "output": "out",
    "to": "torch",
    "path": "out",
}
FUNCTIONS = [name for name in pipesim.__all__ if inspect.isfunction(getattr(pipesim, name))]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_prints_briefly(name):
    result = RESULTS[name]()
    assert len(repr(result)) <= 160 and "\n" not in repr(result)
    assert len(str(result)) <= 500 and len(str(result).splitlines()) <= 8


def test_a_run_prints_its_answers():
    run = pipesim.run("tie_averaged")
    assert repr(run).startswith("<Run tie_averaged: parity FAIL, step time ")
    labels = [line.split("  ")[0] for line in str(run).splitlines()]
    assert labels == ["Parity", "Step time", "Memory", "Expect", "Cause"]


def test_an_export_is_its_text_only_when_printed():
    export = pipesim.export("profiled_costs", "torch-csv")
    assert str(export) == export.text and len(repr(export)) <= 160


def assert_each_argument_is_checked(function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    required = {each.name: REQUIRED[each.name] for each in named if each.default is each.empty}
    for each in named:
        for wrong in (object(), [object()], b"bytes", 1j):
            with pytest.raises(pipesim.ScenarioError) as caught:
                function(**required | {each.name: wrong})
            assert str(caught.value).startswith(f"{each.name}: found ")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_names_an_argument_of_the_wrong_type(name):
    assert_each_argument_is_checked(getattr(pipesim, name))


@pytest.mark.parametrize("name", ["records", "figure", "save_figure", "save_report", "save_trace"])
def test_so_does_a_results_method(name):
    assert_each_argument_is_checked(getattr(pipesim.estimate("profiled_costs"), name))


def test_the_error_says_what_the_argument_takes():
    message = "workers: found '2' .str., but this takes a whole number, an Executor or None."
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.plan("profiled_costs", workers="2")
    with pytest.raises(pipesim.ScenarioError, match="top: found True"):
        pipesim.plan("profiled_costs", top=True)


def test_numpys_numbers_and_generators_will_do(tmp_path):
    assert pipesim.plan(unit_costs(2, 2), top=np.int64(1), memory_margin=0, workers=1).plans
    for name in "ab":
        np.savez(tmp_path / name, w=np.arange(9.0))
    assert pipesim.compare(tmp_path.glob("*.npz")).ties == pipesim.compare(["a.npz", "b.npz"]).ties


def test_a_function_can_still_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(pipesim.estimate)) is pipesim.estimate

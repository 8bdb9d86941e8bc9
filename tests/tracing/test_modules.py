"""A user's own module as the model."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import pipesim
from pipesim import ScenarioError

pytestmark = pytest.mark.torch


def assert_trains_alike(parity, losses, weights):
    assert parity.verdict == "pass", parity.message
    np.testing.assert_allclose(parity.losses, losses, rtol=1e-5)
    assert parity.weights.keys() == weights.keys()
    for name, wanted in weights.items():
        np.testing.assert_allclose(parity.weights[name], wanted, 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"pipeline": {"schedule": "zb-v"}},
        {"pipeline": {"schedule": "interleaved-1f1b"}},
        {"pipeline": {"schedule": "dualpipe"}},
        {"parallel": {"pipeline": 4}, "pipeline": {"schedule": "zb-h1"}},
    ],
    ids=str,
)
def test_a_tie_a_reused_block_and_a_skip_train_as_in_pytorch(kit, tmp_path, sections):
    module, data = kit.Tangled(), kit.token_rows("tokens", "target")
    parity = pipesim.verify(kit.scenario(module, batch=kit.saved(tmp_path, data), **sections))
    assert_trains_alike(parity, *kit.train(module, data, 3, 8, 0.1))


def test_layers_and_ties_have_the_modules_names(kit):
    module = kit.Tangled()
    estimate = pipesim.estimate(kit.scenario(module, pipeline_ranks=4))
    partition = estimate.setup.partition
    names = ["embed", "blocks.0", "blocks.1", "blocks.2", "blocks.0@1", "head"]
    assert [layer.name for layer in partition.graph.layers] == names
    assert len({layer.body for layer in partition.graph.layers[1:4]}) == 1
    assert estimate.parameters == sum(each.numel() for each in module.parameters())
    reused = {f"blocks.0.{name}" for name, _ in module.blocks[0].named_parameters()}
    assert {tie.weight for tie in estimate.ties} == {"embed.weight", *reused}
    assert (0, 3, ("embed",)) in [edge[:3] for edge in partition.edges]


@pytest.mark.parametrize(
    ("runtime", "cause"),
    [
        ({}, None),
        ({"tie_gradient": "none"}, "tie-gradient-not-reduced"),
        ({"tie_gradient": "mean"}, "tie-gradient-averaged"),
        ({"recompute_rng": "fresh"}, "recompute-rng-differs"),
    ],
)
def test_faults_are_named_under_dropout_recompute_and_zero(kit, runtime, cause):
    sections = {"parallel": {"pipeline": 2, "data": 2, "zero": 3}, "runtime": runtime}
    scenario = kit.scenario(kit.Tangled(0.2), training={"recompute": "full"}, **sections)
    parity = pipesim.verify(scenario)
    assert (parity.verdict, parity.cause) == ("fail" if cause else "pass", cause)


def test_a_module_is_trained_on_its_own_loss(kit, tmp_path):
    module, data = kit.OwnLoss(), kit.token_rows("tokens", "labels")
    inputs = dict.fromkeys(data, kit.TOKENS["tokens"])
    parity = pipesim.verify(kit.scenario(module, inputs, batch=kit.saved(tmp_path, data)))
    assert_trains_alike(parity, *kit.train(module, data, 3, 8, 0.1, lambda out: out["loss"]))
    assert pipesim.verify(parity.scenario).losses == parity.losses
    data["labels"][0, 1:] = -100
    uneven = pipesim.verify(kit.scenario(module, inputs, batch=kit.saved(tmp_path, data)))
    assert uneven.cause == "mean-of-means"


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_writes_through_aliases_frozen_weights_and_custom_gradients(kit, tmp_path, zero):
    module, generator = kit.Awkward(), np.random.default_rng(0)
    data = {"x": generator.standard_normal((48, 16), np.float32), "target": np.arange(48) % 3}
    wanted, before = kit.train(module, data, 3, 16, 0.1), copy.deepcopy(module.state_dict())
    parallel = {"pipeline": 3, "data": 2, "zero": zero}
    scenario = kit.scenario(
        module, kit.FEATURES, batch=kit.saved(tmp_path, data), parallel=parallel
    )
    assert_trains_alike(pipesim.verify(scenario), *wanted)
    assert all(each.equal(before[name]) for name, each in module.state_dict().items())
    assert module.training
    assert not hasattr(module, "last")
    assert all(each.grad is None for each in module.parameters())


def test_a_tensor_that_is_filled_piece_by_piece_passes_gradients_on(kit):
    class Filled(kit.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            filled = kit.torch.zeros_like(y)
            filled[:, 1:] = y[:, :-1]
            return filled

    assert pipesim.verify(kit.scenario(Filled(16, 4), kit.FEATURES, 1)).verdict == "pass"


def test_inference_is_in_eval_mode_and_names_each_result(kit, tmp_path):
    module = kit.TwoInputs()
    data = kit.token_rows("tokens", rows=8) | {"x": np.ones((8, 16), np.float32).cumsum(0)}
    batch = kit.saved(tmp_path, data)
    parity = pipesim.verify(kit.scenario(module, kit.TOKENS | kit.FEATURES, 2, False, batch=batch))
    assert parity.verdict == "pass"
    assert list(parity.outputs) == ["total", "parts.0", "parts.1"]
    assert module.training
    wanted = module.eval()(**{name: kit.torch.from_numpy(x) for name, x in data.items()})
    np.testing.assert_allclose(parity.outputs["total"], wanted.total.detach(), 1e-4, 1e-5)


def test_a_mask_of_an_input_is_computed_again_and_not_sent(kit):
    estimate = pipesim.estimate(kit.scenario(kit.TwoInputs(), kit.TOKENS | kit.FEATURES))
    assert [edge.tensors for edge in estimate.setup.partition.edges] == [("encoder.layers.0",)]


def test_batch_norm_differs_by_micro_batch_unless_it_is_in_eval_mode(kit):
    module, inputs = kit.convolutions(), {"input": {"shape": [3, 8, 8]}}
    assert pipesim.verify(kit.scenario(module, inputs)).cause == "batch-norm-per-micro-batch"
    assert module[0][1].num_batches_tracked == 0
    outcome = pipesim.run(kit.scenario(module.eval(), inputs))
    assert outcome.parity.verdict == "pass"
    assert any("eval mode" in each for each in outcome.warnings)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "bf16", "fp16"])
def test_a_module_on_the_meta_device_in_each_format(kit, dtype):
    with kit.torch.device("meta"):
        module = kit.Tangled()
    outcome = pipesim.run(pipesim.load(kit.scenario(module), {"model.dtype": dtype}))
    assert outcome.parity.verdict == "pass", outcome.parity.message
    assert {each.spec.dtype for each in outcome.estimate.setup.graph.weights.values()} == {dtype}


def test_weights_and_buffers_come_from_a_checkpoint(kit, tmp_path):
    from safetensors.torch import save_model

    module, inputs = kit.convolutions(), {"input": {"shape": [3, 8, 8]}}
    module(kit.torch.randn(4, 3, 8, 8))
    save_model(module, tmp_path / "model.safetensors")
    own = pipesim.verify(kit.scenario(module, inputs, trains=False))
    blank = kit.scenario(kit.convolutions().to("meta"), inputs, trains=False)
    loaded = pipesim.verify(pipesim.load(blank, {"model.weights": str(tmp_path)}))
    np.testing.assert_array_equal(loaded.outputs["output"], own.outputs["output"])


def test_a_wrong_trace_fails_against_the_module(kit, monkeypatch):
    from pipesim.model.tracing.calls import AtenCall

    run = AtenCall.run
    monkeypatch.setattr(AtenCall, "run", lambda *given: [1.01 * each for each in run(*given)])
    module = kit.nn.Sequential(kit.nn.Linear(16, 8), kit.nn.Linear(8, 4))
    assert pipesim.verify(kit.scenario(module, {"input": {"shape": [16]}})).verdict == "fail"


def test_control_flow_on_weights_is_refused_with_its_submodule_and_line(kit):
    with pytest.raises(ScenarioError, match=r"blocks\.1 .*traced_modules\.py:\d+ .*weight\.sum"):
        pipesim.estimate(kit.scenario(kit.ReadsWeights(), kit.FEATURES))


def test_control_flow_on_data_is_refused_once_it_takes_another_path(kit):
    class Branching(kit.nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    scenario = kit.scenario(Branching(16, 4), kit.FEATURES, 1)
    assert "x.sum() > 0" in pipesim.estimate(scenario).warnings[0]
    with pytest.raises(ScenarioError, match=r"test_modules\.py:\d+ .*another path"):
        pipesim.verify(scenario)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("parallel.tensor", 2, "tensor parallelism"),
        ("parallel.context", 2, "context parallelism"),
        ("model.inputs", {"token": {"shape": [6], "dtype": "int"}}, "Did you mean 'tokens'"),
        ("model.inputs.tokens.high", 99, "only 23"),
        ("model.inputs.tokens.shape", [7], r"traced_modules\.py:\d+"),
        ("model.module", "package:factory", "runs no code"),
        ("training.loss.output", "outptu", "Did you mean 'output'"),
    ],
)
def test_refusals(kit, key, value, message):
    with pytest.raises(ScenarioError, match=message):
        pipesim.estimate(pipesim.load(kit.scenario(kit.Tangled()), {key: value}))


def test_recompute_and_frozen_weights_save_less(kit):
    def saved_bytes(**keys):
        setup = pipesim.estimate(pipesim.load(kit.scenario(kit.Tangled()), keys)).setup
        return setup.layout.costs.total(0, 0).saved_bytes

    frozen = saved_bytes(**{"model.frozen": ["blocks.1"]})
    assert saved_bytes(**{"training.recompute": "full"}) < frozen < saved_bytes()
    assert saved_bytes(**{"runtime.attention": "unfused"}) > saved_bytes()


def test_plans_sweeps_and_reports(kit, tmp_path):
    module = kit.Tangled()
    open_layout = kit.scenario(module, parallel={}, batch={"global_size": 8})
    open_layout["hardware"]["count"] = 4
    plans = pipesim.plan(open_layout, verify=True)
    assert json.loads(plans.to_json())["scenario"]["model"]["module"] == "Tangled"
    best = plans.plans[0]
    assert best.scenario.model.module is module
    assert pipesim.plan(open_layout, workers=2).plans[0].step_time_s == best.step_time_s
    best.save(tmp_path / "plan.yaml")
    again = pipesim.run(pipesim.load(tmp_path / "plan.yaml", {"model.module": module}))
    assert again.estimate.step_time_s == best.step_time_s
    again.save_report(tmp_path / "report.html")
    assert "blocks.1" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(ScenarioError, match="--module"):
        pipesim.load(tmp_path / "plan.yaml")

    def swept(**options):
        grid, output = {"parallel.pipeline": [1, 2]}, tmp_path / "rows.csv"
        return pipesim.sweep(kit.scenario(module), grid, output=output, verify=True, **options)

    assert [row.parity for row in swept(workers=2).rows] == ["pass", "pass"]
    assert swept().resumed == 2
    module.blocks[1].requires_grad_(False)
    assert swept().resumed == 0


def test_the_command_line_takes_a_factory_from_the_current_folder(kit, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from traced_modules import *\n\ndef build():\n    print('hello')\n    return Tangled()\n"
    )
    scenario = kit.scenario(None)
    del scenario["model"]["module"]
    (tmp_path / "job.json").write_text(json.dumps(scenario))
    paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONSAFEPATH": "1"}

    def run(*options):
        command = [sys.executable, "-m", "pipesim", "run", "job.json", "--json", *options]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | paths, capture_output=True)

    assert json.loads(run("--module", "mine:build").stdout)["parity"]["verdict"] == "pass"
    assert run().returncode == 2
    refused = run("--module", "mine:ReadsWeights", "--set", "model.inputs={x: {shape: [16]}}")
    assert refused.returncode == 2
    assert b"blocks.1" in refused.stdout + refused.stderr

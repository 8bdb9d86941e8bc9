import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import pipesim
from pipesim.cli import main
from pipesim.hardware.device import PRESETS
from pipesim.scenario.loading import bundled_scenarios
from pipesim.schedule.catalogue import SCHEDULES

TINY = {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 8}
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "vocab_size": 128256,
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_folder(name, config):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    return name


def test_a_starter_runs_as_written_from_another_folder():
    Path("configs").mkdir()
    folder = model_folder("my model: #1 {x}", TINY | {"vocab_size": 50})
    run = pipesim.run(pipesim.init(folder, "configs/start.yaml"))
    assert run.ok
    assert run.scenario.runtime.framework == "megatron"
    assert (run.scenario.parallel.pipeline, run.scenario.batch.seq) == (2, 8)
    assert str(Path.cwd()) not in Path("configs/start.yaml").read_text()


def test_a_large_model_gets_degrees_that_fit():
    starter = pipesim.init(model_folder("llama", LLAMA_70B))
    estimate = pipesim.estimate(starter.path)
    assert starter.path == Path("llama.yaml")
    assert estimate.fits
    # Weights, gradients and AdamW's state alone need 14 of these devices.
    assert 16 <= estimate.scenario.parallel.pipeline * estimate.scenario.parallel.tensor <= 32


def test_experts_are_spread_over_replicas_and_not_over_a_wide_tensor_group():
    starter = pipesim.init(model_folder("mixtral", {"model_type": "mixtral"}))
    degrees = starter.scenario.parallel
    assert degrees.tensor == 1
    assert degrees.expert == degrees.data > 1
    assert pipesim.estimate(starter.path).fits


def test_a_copy_of_an_example_means_the_same():
    for name in bundled_scenarios():
        assert pipesim.init(name).scenario.stated() == pipesim.load(name).stated()
    assert "# The devices" in Path("weight_sharing.yaml").read_text()


def test_init_never_overwrites():
    assert "pipesim run recsys.yaml" in CliRunner().invoke(main, ["init", "recsys"]).stdout
    Path("recsys.yaml").write_text("mine")
    result = CliRunner().invoke(main, ["init", "recsys"])
    assert (result.exit_code, Path("recsys.yaml").read_text()) == (2, "mine")
    assert "--output" in result.stderr


@pytest.mark.parametrize(
    ("config", "device", "words"),
    [({"model_type": "mamba"}, None, "not supported"), (TINY, "h100", "h100-sxm")],
)
def test_a_refused_model_leaves_no_file(config, device, words):
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.init(model_folder("model", config), device=device)
    assert not Path("model.yaml").exists()


def test_list_names_all_that_is_bundled():
    listed = json.loads(CliRunner().invoke(main, ["list", "--json"]).stdout)
    wanted = {"scenarios": bundled_scenarios(), "devices": PRESETS, "schedules": SCHEDULES}
    for kind, names in wanted.items():
        assert sorted(entry["name"] for entry in listed[kind]) == sorted(names)
    order = [entry["name"] for entry in listed["scenarios"]]
    assert order.index("weight_sharing") < order.index("clip_per_stage")
    text = CliRunner().invoke(main, ["list", "devices"], env={"COLUMNS": "80"}).stdout
    assert "h100-sxm" in text and "gpipe" not in text


@pytest.mark.hub
def test_from_a_hub_id_to_a_report():
    assert CliRunner().invoke(main, ["init", "openai-community/gpt2"]).exit_code == 0
    result = CliRunner().invoke(main, ["run", "gpt2.yaml", "--report", "gpt2.html"])
    assert result.exit_code == 0, result.output
    assert "124.4 M parameters" in Path("gpt2.html").read_text(encoding="utf-8")

"""What a scenario that needs tracing is told where torch plays no part."""

import pytest

import pipesim
from pipesim import ScenarioError, errors


def estimate(model):
    batch = {"batches_per_step": 1, "seq": 8}
    return pipesim.estimate({"model": model, "batch": batch, "hardware": {"device": "h100-sxm"}})


def test_the_message_says_how_to_install_the_extra(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(ScenarioError, match=r"'t5'.*pip install \"\.\[torch\]\""):
        estimate({"huggingface": {"model_type": "t5"}})


def test_a_hub_models_own_code_is_refused():
    config = {"model_type": "falcon", "auto_map": {"AutoModel": "modeling.Model"}}
    with pytest.raises(ScenarioError, match="auto_map"):
        estimate({"huggingface": config})


def test_a_name_in_place_of_a_module_is_never_imported():
    with pytest.raises(ScenarioError, match=r"runs no code.*--module"):
        estimate({"module": "os:getcwd", "inputs": {"x": {"shape": [1]}}})

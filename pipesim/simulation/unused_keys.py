"""Refusing the keys that could have no effect on a scenario."""

from pipesim.errors import ScenarioError
from pipesim.scenario import Scenario


def refuse_unused_keys(scenario: Scenario) -> None:
    if not scenario.model.costs:
        return
    pipeline, parallel, training = scenario.pipeline, scenario.parallel, scenario.training
    needs_a_model = {
        "pipeline.stages": pipeline.stages,
        "pipeline.split": pipeline.split not in (None, "even"),
        "batch.data": scenario.batch.data,
        "batch.padding": scenario.batch.padding,
        "training.recompute": training and training.recompute != "none",
        "parallel.tensor": parallel.tensor > 1,
        "parallel.sequence": parallel.sequence,
        "parallel.zero": parallel.zero,
    }
    for key, is_stated in needs_a_model.items():
        if is_stated:
            raise ScenarioError("needs a model, but `model.costs` has only times. Remove it.", key)
    if training and not scenario.trains:
        raise ScenarioError("has no backward time. Add `input_grad`.", "model.costs")

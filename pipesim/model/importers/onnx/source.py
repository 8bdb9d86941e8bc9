"""The graph of `model.onnx`."""

from pipesim.errors import ScenarioError, require_extra
from pipesim.model.graph import Graph
from pipesim.scenario import Scenario


def build(scenario: Scenario) -> Graph:
    require_extra("onnx", "onnx", "`model.onnx`")
    no_effect = {
        "training": scenario.training,
        "model.dropout": scenario.model.dropout,
        "model.frozen": scenario.model.frozen,
        "batch.padding": scenario.batch.padding,
    }
    for key, value in no_effect.items():
        if value:
            raise ScenarioError("an ONNX model is for inference only. Remove this key.", key)

    from pipesim.model.importers.onnx.importing import import_graph

    return import_graph(scenario)

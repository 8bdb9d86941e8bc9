"""For each supported ONNX operator, the rule that says it in our operators."""

from pipesim.model.importers.onnx.rules import arithmetic, nested, networks, sequences, shapes

RULES = arithmetic.RULES | nested.RULES | networks.RULES | sequences.RULES | shapes.RULES

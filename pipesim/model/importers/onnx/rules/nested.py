"""Nodes that stand for others: branches, and operators that the standard spells out in nodes."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from pipesim.model.importers.onnx.call import Call, Rule
from pipesim.model.importers.onnx.file import element_type_of
from pipesim.model.importers.onnx.values import Value

_SPELLED_OUT = (
    "Attention MeanVarianceNormalization ReduceLogSum RotaryEmbedding Shrink ThresholdedRelu"
)


def _if(call: Call, _: Value) -> list[Value | None]:
    """Exporters branch on shapes, which are known here."""
    branch = call.setting("then_branch" if np.all(call.setting("cond")) else "else_branch")
    own = {each.name: call.stored(f"{call.name}/{each.name}", each) for each in branch.initializer}
    scope = call.inline(call, branch.node, {**call.scope, **own}, call.opset)
    return [scope[each.name] for each in branch.output]


def _spelled_out(call: Call, *inputs: Value | None) -> list[Value | None]:
    function = _definition(call)
    for node in function.node:
        given = [each for each in node.attribute if not each.ref_attr_name]
        for reference in (each for each in node.attribute if each.ref_attr_name):
            if (value := call.setting(reference.ref_attr_name)) is not None:
                given.append(helper.make_attribute(reference.name, value, attr_type=reference.type))
        node.ClearField("attribute")
        node.attribute.extend(given)
    known = {name: x for name, x in zip(function.input, inputs, strict=False) if x}
    scope = call.inline(call, function.node, known, function.opset_import[0].version)
    return [scope.get(name) for name in function.output]


def _definition(call: Call) -> Any:
    schema = onnx.defs.get_schema(call.node.op_type, call.opset)
    if schema.has_function:
        return schema.function_body
    types = [
        helper.make_tensor_type_proto(element_type_of(x.spec.dtype), x.shape).SerializeToString()
        if x
        else b""
        for x in call.inputs
    ]
    body = schema.get_context_dependent_function(call.node.SerializeToString(), types)
    return onnx.FunctionProto.FromString(body)


RULES: dict[str, Rule] = {"If": _if, **dict.fromkeys(_SPELLED_OUT.split(), _spelled_out)}

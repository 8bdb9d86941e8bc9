"""The onnx package's own test cases: every one that is made of supported operators alone."""

import re
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_kit import verify_on

from pipesim import ScenarioError
from pipesim.model.importers.onnx.file import OnnxFile, all_nodes, format_of
from pipesim.model.importers.onnx.rules import RULES, sequences
from pipesim.model.importers.onnx.tracing import Tracer
from pipesim.model.importers.onnx.values import evaluate
from pipesim.ops.base import ShapeError
from pipesim.ops.forward_only.pointwise import computed_as
from pipesim.ops.tensors import Spec

pytestmark = pytest.mark.slow

DISPUTED = re.compile(
    # Spelled out as log(sum(exp)), which cannot give the -8e-18 that it expects.
    r"test_logsoftmax_small_log_probability_.*_expanded"
    # Counts the room for a last, partial window as padding, which onnxruntime does not.
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
REFUSALS = r"is not supported|has opset [1-6]\."


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [
            case
            for case in collect_testcases()
            if all(node.op_type in RULES for node in all_nodes(case.model.graph))
            and all(each.type.HasField("tensor_type") for each in case.model.graph.input)
            and all(each.type.HasField("tensor_type") for each in case.model.graph.output)
        ]


def arrays(values):
    return [
        numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each)
        for each in values
    ]


def save(case, path, fed=0):
    """A case's inputs share no batch axis, so all but the first `fed` are stored in the file."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    pairs = list(zip(model.graph.input, arrays(case.data_sets[0][0]), strict=True))
    model.graph.initializer.extend(numpy_helper.from_array(x, d.name) for d, x in pairs[fed:])
    onnx.save(model, path)
    return path


def matches(case, outputs):
    for found, wanted in zip(outputs, arrays(case.data_sets[0][1]), strict=True):
        if found.dtype.kind == "f":
            # 16-bit formats are computed wide, and the expected values are rounded.
            rtol = max(case.rtol, 2 * float(ml_dtypes.finfo(wanted.dtype).eps))
            close = np.isclose(found.ravel(), wanted.astype(float).ravel(), rtol, case.atol, True)
        else:
            close = found.ravel() == wanted.ravel()
        if not close.all():
            return False
    return True


def folded_outputs(case, path):
    file = OnnxFile(save(case, path))
    trace = Tracer(file).trace({})
    outputs = [evaluate(trace[name], {}) for name in file.outputs]
    for name, found, wanted in zip(
        file.outputs, outputs, arrays(case.data_sets[0][1]), strict=True
    ):
        dtype = format_of(helper.np_dtype_to_tensor_dtype(wanted.dtype))
        assert trace[name].spec == Spec(wanted.shape, dtype), case.name
        assert (found.shape, found.dtype.kind) == (wanted.shape, computed_as(dtype).kind), case.name
    return outputs


def test_each_case_passes_or_is_refused_with_its_reason(cases, tmp_path):
    passed, refused, disputed = [], [], []
    for case in cases:
        try:
            outputs = folded_outputs(case, tmp_path / "case.onnx")
        except (ScenarioError, ShapeError) as error:
            assert re.search(REFUSALS, str(error)), case.name
            refused.append(case)
        else:
            (passed if matches(case, outputs) else disputed).append(case)
    print(f"onnx {onnx.__version__}, {len(RULES)} operators, {len(cases)} cases:", end=" ")
    print(f"{len(passed)} pass, {len(refused)} are refused, {len(disputed)} differ")
    assert [case.name for case in disputed if not DISPUTED.match(case.name)] == []
    covered = {node.op_type for case in passed for node in case.model.graph.node}
    assert covered >= RULES.keys() - sequences.RULES.keys()  # their cases take or give sequences
    assert len(passed) > 0.8 * len(cases)


def test_in_each_disputed_case_onnxruntime_gives_what_we_give(cases, tmp_path):
    import onnxruntime

    compared = 0
    for case in cases:
        if not DISPUTED.match(case.name) or case.model.opset_import[0].version > 22:
            continue  # onnxruntime lags behind the newest opsets
        (ours,) = folded_outputs(case, tmp_path / "case.onnx")
        if not matches(case, [ours]):
            session = onnxruntime.InferenceSession(case.model.SerializeToString())
            (theirs,) = session.run(None, {"x": arrays(case.data_sets[0][0])[0]})
            np.testing.assert_allclose(ours, theirs, case.rtol, case.atol, err_msg=case.name)
            compared += 1
    assert compared


def test_cases_give_the_same_through_the_pipeline(cases, tmp_path):
    """With the first input as data. This also reaches each operator's cost and its arena slot."""
    ran = 0
    for case in cases:
        first = arrays(case.data_sets[0][0])[:1]
        is_batch = first and first[0].ndim and first[0].size and first[0].dtype.kind in "fiub"
        if not is_batch or len(case.model.graph.node) > 1 or DISPUTED.match(case.name):
            continue
        data = {case.model.graph.input[0].name: np.concatenate(first * 2)}
        keys = {"batch__micro_batch_size": len(first[0]), "batch__batches_per_step": 2}
        path = save(case, tmp_path / "case.onnx", fed=1)
        try:
            parity = verify_on(path, data, tmp_path, parallel__pipeline=1, **keys)
        except ScenarioError as error:
            assert re.search(f"{REFUSALS}|must be constant|holds no values", str(error)), case.name
            continue
        # The last copy: there is one for each run or, if no input affects it, for each sample.
        pairs = zip(case.model.graph.output, arrays(case.data_sets[0][1]), strict=True)
        outputs = [parity.outputs[each.name].ravel()[-wanted.size :] for each, wanted in pairs]
        assert parity.verdict != "fail" and matches(case, outputs), case.name
        ran += 1
    assert ran > 400

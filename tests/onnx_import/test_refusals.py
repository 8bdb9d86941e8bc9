"""Bad files and scenarios get a reason, never a traceback."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_kit import random, scenario_for, verify_on, write_model

import pipesim
from pipesim.model.importers.onnx.rules import RULES

MLP = "(float[N, 4] x) => (float[N, 4] y) { a = MatMul(x, w)  y = Tanh(a) }"
LOOKUP = "(int64[N, S] ids) => (float[N, S] y) { a = Gather(w, ids)  y = Tanh(a) }"


def refusal(path, **keys):
    with pytest.raises(pipesim.ScenarioError) as caught:
        pipesim.estimate(scenario_for(path, **keys))
    return str(caught.value)


def with_external_data(folder, **entries):
    model = onnx.load(path := write_model(folder, MLP, w=random(4, 4)))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


def test_unsupported_operators_are_all_listed_at_once(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        a = Det(x)  b = Relu(a)  c = NonZero(b)  d = Det(c)  y = com.example.Relu(d)
    }"""
    assert "Det (2), NonZero (1), com.example.Relu (1)" in refusal(write_model(tmp_path, text))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1", None])
def test_a_corrupt_file(tmp_path, content):
    path = write_model(tmp_path, MLP, w=random(4, 4))
    path.write_bytes(path.read_bytes()[:-30] if content is None else content)
    assert "is not a valid ONNX model" in refusal(path)


def test_a_path_that_is_no_file(tmp_path):
    assert "cannot read" in refusal(tmp_path / "absent.onnx")
    assert "cannot read" in refusal(tmp_path)


def test_any_damaged_byte_gives_a_result_or_a_refusal(tmp_path):
    path = write_model(tmp_path, MLP, w=random(4, 4))
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x83]) + whole[place + 1 :])
        refused += 1
        with suppress(pipesim.ScenarioError):
            pipesim.estimate(scenario_for(path))
            refused -= 1
    assert 0 < refused < len(whole)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, way):
    (folder := tmp_path / "model").mkdir()
    (outside := tmp_path / "model.bin").write_bytes(random(4, 4).tobytes())
    (folder / "link").symlink_to(outside)
    location = {"relative": "../model.bin", "absolute": outside, "link": "link"}[way]
    assert "outside the model's folder" in refusal(with_external_data(folder, location=location))


def test_external_data_in_a_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    (blobs / "1234").write_bytes(random(4, 4).tobytes())
    (snapshot / "data").symlink_to(blobs / "1234")
    (snapshot / "model.onnx").symlink_to(with_external_data(blobs, location="data"))
    assert pipesim.verify(scenario_for(snapshot / "model.onnx")).verdict == "pass"


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"location": "absent"}, "is missing"),
        ({"location": "data", "offset": 8}, "is damaged"),
        ({"location": "data", "offset": -8}, "is damaged"),
        ({"location": "data", "length": 60}, "is damaged"),
    ],
)
def test_external_data_that_is_not_all_there(tmp_path, entries, reason):
    (tmp_path / "data").write_bytes(random(4, 4).tobytes())
    assert reason in refusal(with_external_data(tmp_path, **entries))


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"training": {"optimizer": "sgd"}}, "training: an ONNX model is for inference"),
        ({"model__dropout": 0.1}, "model.dropout"),
        ({"batch__padding": 0.1}, "batch.padding"),
        ({"batch__seq": 9}, "batch.seq: no input"),
        ({"parallel__tensor": 2}, "parallel.tensor"),
    ],
)
def test_keys_that_would_have_no_effect(tmp_path, keys, reason):
    assert reason in refusal(write_model(tmp_path, MLP, w=random(4, 4)), **keys)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (LOOKUP, "Give batch.seq"),
        (MLP.replace("[N, 4] x", "[N, H, W] x"), "Give batch.data"),
        (MLP.replace("N", "3"), "fixed batch of 3"),
        (MLP.replace("[N, 4] x", "[N, 5] x"), "MatMul 'a': the inner sizes"),
        (MLP.replace("[N, 4] x", "[N, 4] x, float[4] z"), "must share a batch axis"),
        (MLP.replace("Tanh(a)", "Tanh(b)"), "reads 'b' before anything gives it"),
        (MLP.replace("Tanh(a)", "Tanh<alpha = 2.0>(a)"), "alpha"),
        (MLP.replace("Tanh(a)", "Softmax<axis = 2>(a)"), "there is no axis"),
        (MLP.replace("Tanh(a)", "Reshape(a, x)"), "its shape must be constant"),
        (MLP.replace("Tanh(a)", "Reshape(a, frozen)"), "fp32[4, 4] cannot take the shape [2, 4]"),
        (MLP.replace("Tanh(a)", "Gemm<transB = 1>(a, a)"), "does not grow in step with the batch"),
        (MLP.replace("Tanh(a)", "Gather<axis = 1>(a, frozen)"), "has no entries 2 to 4"),
    ],
)
def test_graphs_that_cannot_run(tmp_path, text, reason):
    assert reason in refusal(write_model(tmp_path, text, w=random(4, 4), frozen=[2, 4]))


def test_indices_out_of_range(tmp_path):
    ids = np.arange(12).reshape(6, 2)
    with pytest.raises(pipesim.ScenarioError, match="holds the index 11, outside 0 to 10"):
        verify_on(write_model(tmp_path, LOOKUP, w=random(11)), {"ids": ids}, tmp_path)
    shifted = LOOKUP.replace("a = Gather(w, ids)", "next = Add(ids, one)  a = Gather(w, next)")
    with pytest.raises(pipesim.ScenarioError, match="out of range: index 12"):
        verify_on(write_model(tmp_path, shifted, w=random(12), one=1), {"ids": ids}, tmp_path)


def test_the_docs_list_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    assert ", ".join(sorted(RULES)) in " ".join(page.split())

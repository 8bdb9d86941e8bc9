"""A stored row is used again only for the same job, and none is ever lost."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from scenario_kit import tiny_lm, unit_costs

import pipesim

GRID = {"seed": [1, 2]}
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 11}
SPARSE = {
    "inputs": {"x": {"shape": [4], "file": "rows.svm"}},
    "layers": [{"name": "out", "op": "matmul", "width": 2}],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def swept(scenario, grid=GRID, output="rows.csv", **options):
    """The result, which must be that of a sweep with nothing stored."""
    result = pipesim.sweep(scenario, grid, output=output, **options)
    assert result.rows == pipesim.sweep(scenario, grid, **options).rows
    return result


@pytest.mark.parametrize(
    ("keys", "name", "before", "after"),
    [
        (
            {"model": {"huggingface": "."}},
            "config.json",
            json.dumps(CONFIG),
            json.dumps(CONFIG | {"n_layer": 4}),
        ),
        ({"model": {"huggingface": "."}}, "config.json", "{", json.dumps(CONFIG)),
        (
            {"hardware__device": "outer.yaml"},
            "inner.yaml",
            "{preset: v100, memory: 1 kB}",
            "{preset: v100, memory: 1 GB}",
        ),
        (
            {"pipeline__schedule": "order.csv", "batch__batches_per_step": 2},
            "order.csv",
            "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1",
            "0F0,0B0,0F1,0B1\n1F0,1B0,1F1,1B1",
        ),
        (
            {"model": SPARSE, "parallel": {}},
            "rows.svm",
            "1 1:1\n0 2:1\n" * 4,
            "1 1:1 2:1 3:1\n0 2:1 4:1\n" * 4,
        ),
    ],
    ids=["config", "mended config", "device behind a device", "schedule", "sparse input"],
)
def test_a_changed_file_gives_new_rows(folder, keys, name, before, after):
    (folder / "outer.yaml").write_text(json.dumps({"preset": str(folder / "inner.yaml")}))
    (path := folder / name).write_text(before)
    old, stored, times = swept(tiny_lm(**keys)), (folder / "rows.csv").read_bytes(), path.stat()
    path.write_text(after)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    new = swept(tiny_lm(**keys))
    assert (new.resumed, new.failed) == (0, 0)
    assert new.rows != old.rows
    assert (folder / "rows.old.csv").read_bytes() == stored
    assert "rows.old.csv" in new.warnings[0]


@pytest.mark.parametrize("changed", ["data", "weights"])
def test_changed_tensors_are_verified_again(changed):
    scenario = tiny_lm(batch__data="tokens.npy")
    np.save("tokens.npy", np.arange(56).reshape(8, 7) % 37)
    weights = pipesim.verify(scenario).weights
    save_file(weights, "model.safetensors")
    scenario["model"]["weights"] = "."
    pipesim.sweep(scenario, {"seed": [1]}, output="rows.csv", verify=True)
    assert pipesim.sweep(scenario, {"seed": [1]}, output="rows.csv", verify=True).resumed == 1
    if changed == "data":
        np.save("tokens.npy", np.arange(56).reshape(8, 7) % 36)
    else:
        save_file({name: 2 * value for name, value in weights.items()}, "model.safetensors")
    assert pipesim.sweep(scenario, {"seed": [1]}, output="rows.csv", verify=True).resumed == 0


def test_an_onnx_models_external_data_counts(folder):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        product (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype="float32"), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    scenario = unit_costs(1, 2, model={"onnx": "m.onnx"}, hardware__device="v100")
    assert swept(scenario).failed == 0
    assert swept(scenario).resumed == 2
    (folder / "w.bin").write_bytes(bytes(16))
    assert swept(scenario).resumed == 0


@pytest.mark.parametrize("output", ["rows.csv", "rows.jsonl"])
def test_a_grid_may_gain_device_files_and_keys(folder, output):
    for name in ("a.yaml", "b.yaml"):
        (folder / name).write_text("preset: v100")
    swept(tiny_lm(), {"hardware.device": ["a.yaml"]}, output)
    wider = {"batch.seq": [4, 6], "hardware.device": ["b.yaml", "a.yaml"]}
    assert swept(tiny_lm(), wider, output).resumed == 1
    assert not list(folder.glob("rows.old*"))
    (folder / "b.yaml").write_text("preset: h200")
    assert swept(tiny_lm(), wider, output).resumed == 2


def test_rows_follow_their_folder(folder):
    (first := folder / "first").mkdir()
    (first / "config.json").write_text(json.dumps(CONFIG))
    (first / "s.json").write_text(json.dumps(tiny_lm(model={"huggingface": "config.json"})))
    swept(first / "s.json", output=first / "rows.csv")
    shutil.move(first, folder / "second")
    assert swept("second/s.json", output="second/rows.csv").resumed == 2


@pytest.mark.parametrize("output", ["rows.csv", "rows.jsonl"])
def test_no_copy_replaces_another(folder, monkeypatch, output):
    path, stored = folder / output, []
    for version in ("1", "2", "3"):
        monkeypatch.setattr("pipesim.search.sweep.row_ids.__version__", version)
        assert swept(unit_costs(2, 4), output=path).resumed == 0
        stored.append(path.read_bytes())
    assert swept(unit_costs(2, 4), {"seed": [2]}, path).resumed == 1
    copies = [path.with_stem(stem) for stem in ("rows.old", "rows.old2", "rows.old3")]
    assert [each.read_bytes() for each in copies] == stored


@pytest.mark.parametrize(
    ("edit", "resumed", "is_kept"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), 2, False),
        (lambda text: text.replace(",", ";"), 2, False),
        (lambda text: text.replace("\n", ",note\n"), 2, True),
        (lambda text: text + "my own remark", 2, True),
        (lambda text: text.replace("true", "TRUE").replace("15.0", "20"), 0, True),
        (lambda text: text.replace("15.0", "", 1), 1, True),
    ],
    ids=["windows", "semicolons", "a column of notes", "a remark", "rounded", "a cleared cell"],
)
def test_an_edited_file_loses_nothing(folder, edit, resumed, is_kept):
    swept(unit_costs(2, 4))
    edited = edit((folder / "rows.csv").read_text()).encode()
    (folder / "rows.csv").write_bytes(edited)
    assert swept(unit_costs(2, 4)).resumed == resumed
    assert [each.read_bytes() for each in folder.glob("rows.old*")] == [edited] * is_kept

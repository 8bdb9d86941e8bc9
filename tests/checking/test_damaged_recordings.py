"""A recording that was edited afterwards is refused by name, and never taken for a fault."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import pipesim
from pipesim.recording.hooks.sampling import FOLD, RUN

SHAPE, STARTS = [16, 32], np.array([0, 100, 300])
STORED = len(STARTS) * RUN


def step():
    """One sampled matrix, as `record` writes it."""
    draw = np.random.default_rng(0).standard_normal
    kinds = ("weight", "grad", "update", "state.exp_avg")
    tensors = {f"{kind}/w": draw(STORED, np.float32) for kind in kinds} | {
        "starts/w": STARTS,
        "probe_positions/w": np.arange(8),
        "probe_weight/w": ones(8),
        "passes/w": ones(2, 8),
    }
    weight = {"shape": SHAPE, "format": "fp32", "span": [0, 512], "update_format": "fp32", "use": 0}
    return tensors, {"weights": {"w": weight | {"aliases": ["a", "b"]}}}


def ones(*shape):
    return np.ones(shape, np.float32)


def recording(folder, edit=lambda tensors, facts: None, edited="step0"):
    call = {"output0": ones(3, FOLD)}, {"root": 0, "widths": {"output0": 32}}
    folder.mkdir()
    for name, (tensors, facts) in {"step0": step(), "step1": step(), "call0": call}.items():
        if name == edited:
            edit(tensors, facts)
        metadata = {"pipesim": json.dumps(facts)} if facts else None
        save_file(tensors, folder / f"rank0.{name}.safetensors", metadata)
    return folder


def assert_refused(tmp_path, edit, edited, words):
    sound, damaged = recording(tmp_path / "sound"), recording(tmp_path / "damaged", edit, edited)
    for pair in ((damaged, sound), (sound, damaged), (damaged, None)):
        with pytest.raises(pipesim.ScenarioError, match=words) as refusal:
            pipesim.compare(*pair)
        assert str(damaged) in str(refusal.value)


def test_a_sound_one_is_compared(tmp_path):
    result = pipesim.compare(recording(tmp_path / "run"), recording(tmp_path / "reference"))
    assert {check.phase for check in result.checks} >= {"gradients", "updated weights"}


@pytest.mark.parametrize("edited", ["step0", "step1"])
@pytest.mark.parametrize("kind", ["weight", "grad", "update", "probe_weight", "passes"])
def test_a_tensor_that_was_removed(tmp_path, kind, edited):
    assert_refused(tmp_path, lambda x, _: x.pop(f"{kind}/w"), edited, f"{kind}/w is missing")


@pytest.mark.parametrize("edited", ["step0", "step1"])
@pytest.mark.parametrize(
    "kind", ["weight", "grad", "update", "state.exp_avg", "probe_weight", "passes"]
)
def test_a_tensor_that_was_resized(tmp_path, kind, edited):
    def edit(tensors, _):
        tensors[f"{kind}/w"] = tensors[f"{kind}/w"][..., :5].copy()

    assert_refused(tmp_path, edit, edited, f"{kind}/w has shape")


@pytest.mark.parametrize(
    ("edit", "edited", "words"),
    [
        (lambda _, f: f["weights"]["w"].update(span=[0, 50]), "step0", "grad/w has shape"),
        (lambda _, f: f["weights"]["w"].update(span=[0, 999]), "step1", "span 0 to 999"),
        (lambda _, f: f["weights"]["w"].update(span=[-1, 512]), "step0", "span -1 to 512"),
        (lambda _, f: f["weights"]["w"].update(shape=[32, 32]), "step1", "--steps 1"),
        (lambda _, f: f["weights"].clear(), "step0", "does not describe w"),
        (lambda _, f: f["weights"].clear(), "step1", "does not describe w"),
        (lambda _, f: f.clear(), "step1", "metadata is gone"),
        (lambda x, _: x.pop("starts/w"), "step0", "should have 512 values"),
        (lambda x, _: x.update({"starts/w": -STARTS}), "step0", "starts/w has no places"),
        (lambda x, _: x.update(output0=ones(3, 5)), "call0", "output0 has shape"),
        (lambda x, _: x.clear(), "call0", "output0 is missing"),
    ],
)
def test_metadata_that_does_not_suit_the_tensors(tmp_path, edit, edited, words):
    assert_refused(tmp_path, edit, edited, words)


def test_a_tie_may_name_only_aliases(tmp_path):
    assert pipesim.compare(recording(tmp_path / "run"), ties="a=b").verdict == "inconclusive"

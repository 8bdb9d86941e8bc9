"""Folders of tensors and files of prompts, as they are after copying and saving."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from fuzz_kit import quick, result_or_refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from scenario_kit import inference, tiny_lm

import pipesim

SNAPSHOTS = Path(__file__).with_name("dumps") / "case01"
PROMPTS = np.arange(12).reshape(3, 4)


def served(path):
    return inference(tiny_lm(batch={"data": str(path)}, serving={"output_tokens": 1}))


def test_a_stray_file_in_a_recording_is_named_and_is_no_rank(tmp_path):
    for name in ("rank0.step0", "rank0.step0 (1)"):
        shutil.copy(SNAPSHOTS / "rank0.safetensors", tmp_path / f"{name}.safetensors")
    with pytest.raises(pipesim.ScenarioError, match=r"\(1\).safetensors is not of the recording"):
        pipesim.compare(tmp_path, SNAPSHOTS / "reference.safetensors")


@pytest.mark.parametrize(
    ("prompts", "words"), [(PROMPTS[0], r"of shape \[4\]"), (PROMPTS / 1, "holds float64")]
)
def test_what_is_no_table_of_tokens_is_described(tmp_path, prompts, words):
    np.save(tmp_path / "prompts.npy", prompts)
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.estimate(served(tmp_path / "prompts.npy"))


@pytest.mark.parametrize(
    ("old", "new"), [(b"}", b" "), (b"4), }" + b" " * 20, b"4" + b"0" * 20 + b"), }")]
)
def test_a_damaged_header_is_refused(tmp_path, old, new):
    np.save(path := tmp_path / "prompts.npy", PROMPTS)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(pipesim.ScenarioError, match="cannot read"):
        pipesim.estimate(served(path))


@settings(quick, max_examples=15)
@given(st.integers(0, 224), st.sampled_from([0, 1, 999]), st.binary(max_size=2))
def test_damaged_prompts(tmp_path_factory, start, length, patch):
    np.save(path := tmp_path_factory.getbasetemp() / "prompts.npy", PROMPTS)
    content = path.read_bytes()
    path.write_bytes(content[:start] + patch + content[start + length :])
    with result_or_refusal():
        assert pipesim.estimate(served(path)).serving

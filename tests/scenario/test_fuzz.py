"""Whatever is typed, the answer is a result or a ScenarioError."""

from contextlib import suppress

import pytest
from fuzz_kit import joined, keys_of, quick, result_or_refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from scenario_kit import tiny_lm, unit_costs
from serving_kit import served_8b

import pipesim
from pipesim.scenario import units
from pipesim.scenario.expect import parse_bounds
from pipesim.scenario.loading import bundled_scenarios
from pipesim.scenario.overrides import parse_assignment


def estimate_or_refuse(source, overrides=None):
    with result_or_refusal():
        result = pipesim.estimate(pipesim.load(source, overrides))
        assert result.step_time_s >= 0
        assert result.to_json()


QUANTITIES = joined(
    "1", "0", ".", "e", "999", "-", "_", " ", "ms", "GiB", "Gb/s", "%", "<", ">=", ","
)
WORDS = [
    "auto",
    "zb-v",
    "dualpipe",
    "lockstep",
    "memory",
    "balanced",
    "1 ms",
    "bf16",
    "relu",
    "\0",
    "",
]
SCALARS = st.sampled_from([None, True, -1, 0, 1, 2, 3, 7, 0.5, 2**31, 1e30, float("nan"), *WORDS])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=2),
    max_leaves=4,
)
BASES = [tiny_lm(), unit_costs(2, 3), pipesim.load("weight_sharing").stated()]


@quick
@given(QUANTITIES)
def test_units_and_bounds(text):
    for parse in (units.TIME.parse, units.SIZE.parse, units.BANDWIDTH.parse):
        with suppress(ValueError):
            assert abs(parse(text)) < float("inf")
    with suppress(ValueError):
        assert parse_bounds("step_time_s", text)
    with suppress(pipesim.ScenarioError):
        assert pipesim.run(unit_costs(1, 1, expect={"step_time_s": text})).expectations


@quick
@given(
    joined(
        "batch",
        "pipeline",
        "split",
        "seq",
        ".",
        "0",
        "=",
        "=",
        "[",
        "]",
        "{",
        ":",
        "*",
        "&",
        "!",
        "3",
    )
)
def test_set(text):
    with suppress(pipesim.ScenarioError):
        estimate_or_refuse(tiny_lm(), dict([parse_assignment(text)]))


@quick
@given(st.data())
def test_any_value_at_any_key(data):
    base = data.draw(st.sampled_from(BASES))
    filled = pipesim.estimate(base).scenario.model_dump(mode="json")
    keys = st.sampled_from(sorted(keys_of(filled)))
    estimate_or_refuse(base, data.draw(st.dictionaries(keys, VALUES, min_size=1, max_size=2)))


HUGGING_FACE = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "vocab_size": 37}
HUGGING_FACE |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
HUGGING_FACE |= {"rope_scaling": {"rope_type": "linear", "factor": 2}, "head_dim": 8}
CALIBRATED = {
    "preset": "h100-sxm",
    "tuning": {"matmul_efficiency": 0.8, "launch_s": 7e-6, "step_s": 0.01, "resident_bytes": 9},
    "checked": {"against": "a step", "time_error": 0.01, "steps": 1, "features": ["1f1b"]},
}
SECTIONS = {
    "serving": served_8b(serving__requests=4, serving__output_tokens=3),
    "measured": tiny_lm(measured={"step_time_s": "2 s", "peak_memory_bytes": "1 GiB"}),
    "model": tiny_lm(model={"huggingface": HUGGING_FACE}),
    "hardware": tiny_lm(hardware__device=CALIBRATED),
}


@pytest.mark.parametrize("section", SECTIONS)
@settings(quick, max_examples=40)
@given(data=st.data())
def test_any_value_in_a_section_that_the_bases_lack(section, data):
    base = pipesim.estimate(SECTIONS[section]).scenario
    stated = SECTIONS[section] if section in ("model", "hardware") else base.model_dump(mode="json")
    keys = st.sampled_from(sorted(keys_of(stated[section], f"{section}.")))
    values = VALUES | st.sampled_from([1e-300, 1e300, 10**400])
    changes = data.draw(st.dictionaries(keys, values, min_size=1, max_size=2))
    estimate_or_refuse(SECTIONS[section], changes)


@pytest.mark.parametrize(
    ("key", "value"), [("tuning.matmul_efficiency", 1e-300), ("checked.time_error", 1e300)]
)
def test_a_devices_constant_that_would_overflow_is_refused(key, value):
    with pytest.raises(pipesim.ScenarioError, match=key):
        pipesim.estimate(pipesim.load(SECTIONS["hardware"], {f"hardware.device.{key}": value}))


@quick
@given(
    st.integers(0, 700),
    st.integers(0, 9),
    st.binary(max_size=3) | joined(*"[]{}:,-&*!|>'\"#\n\t%?").map(str.encode),
)
def test_damaged_files(tmp_path_factory, start, length, patch):
    content = bundled_scenarios()["weight_sharing"].read_bytes()
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_bytes(content[:start] + patch + content[start + length :])
    estimate_or_refuse(path)


CELLS = [
    "0F0",
    "0B0",
    "1F0",
    "1B0",
    "1I0",
    "1W0",
    "0F1",
    "0SEND_F0",
    "1RECV_F0",
    "0UNSHARD",
    "(0F0;0B0)OVERLAP_F_B",
]


@quick
@given(
    st.lists(st.lists(st.sampled_from(CELLS) | st.text(max_size=2), max_size=5), max_size=3),
    st.booleans(),
)
def test_schedule_files(tmp_path_factory, rows, trains):
    path = tmp_path_factory.getbasetemp() / "schedule.csv"
    path.write_text("\n".join(map(",".join, rows)), encoding="utf-8")
    costs = {"forward": 1, "input_grad": 1 if trains else None}
    estimate_or_refuse({"model": {"costs": costs}, "pipeline": {"schedule": str(path)}})

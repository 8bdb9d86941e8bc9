"""Exit statuses and what goes to which stream."""

import json

import pytest
from click.testing import CliRunner

from pipesim.cli import main


def call(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_json_is_one_line_for_each_scenario():
    outcome = call("run", "weight_sharing", "profiled_costs", "--json")
    first, second = map(json.loads, outcome.stdout.splitlines())
    assert outcome.exit_code == 0
    assert first["parity"]["verdict"] == "pass"
    assert first["scenario"]["runtime"]["tie_gradient"] == "sum"
    assert second["parity"] is None
    assert [second["estimate"][key] for key in ("fits", "mfu", "parameters")] == [None] * 3


@pytest.mark.parametrize(
    ("command", "assignment", "status"),
    [
        ("run", "expect.step_time_s=< 1 s", 0),
        ("run", "expect.step_time_s=> 1 s", 1),
        ("run", "expect.bubble_fraction=>= 5%, < 100%", 0),
        ("run", "expect.ties.word_embedding=3", 1),
        ("run", "expect.parity=fail", 1),
        ("run", "hardware.device={preset: ipu-gc200, memory: 1 MiB}", 1),
        ("estimate", "expect.parity=fail", 0),
        ("verify", "expect.step_time_s=> 1 s", 0),
        ("run", "batch.size=1", 2),
        ("run", "nonsense", 2),
    ],
)
def test_exit_status_follows_what_the_command_can_judge(command, assignment, status):
    outcome = call(command, "weight_sharing", "--set", assignment)
    assert outcome.exit_code == status
    assert (outcome.stdout == "") == (status == 2)


def test_an_expected_failure_is_a_success():
    assert call("verify", "pytorch_tie_trap", "--set", "expect={parity: fail}").exit_code == 0
    assert call("verify", "pytorch_tie_trap", "--set", "expect={}").exit_code == 1


def test_a_deadlock_exits_with_1():
    rows = "pipeline.schedule=[[0F0, 0B0, 0F1, 0B1], [1F0, 1F1, 1B0, 1B1]]"
    outcome = call("run", "profiled_costs", "--set", rows, "--set=parallel={}", "--set=batch={}")
    assert outcome.exit_code == 1
    assert "device 0 waits at 0B0" in outcome.stdout


def test_one_bad_file_does_not_stop_the_others():
    outcome = call("run", "missing.yaml", "profiled_costs", "--json")
    assert outcome.exit_code == 2
    assert "missing.yaml" in outcome.stderr
    assert json.loads(outcome.stdout)["name"] == "profiled_costs"


def test_the_schema_describes_the_file():
    schema = json.loads(call("schema").stdout)
    assert schema["required"] == ["model"]
    assert schema["additionalProperties"] is False
    assert "zb-v" in json.dumps(schema["$defs"]["Pipeline"])


def test_the_help_lists_the_commands():
    outcome = call("--help")
    assert outcome.exit_code == 0
    assert "estimate" in outcome.stdout

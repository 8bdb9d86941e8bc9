"""PyTorch's schedule files: their times, their faults and their deadlocks."""

import cProfile
import csv
import pstats
import re
from pathlib import Path

import pytest
from scenario_kit import tiny_lm, unit_costs

import pipesim
from pipesim.schedule.csv_format import read_csv, to_csv
from pipesim.schedule.validate import validated

DATA = Path(__file__).with_name("data")
EXPECTED = list(csv.DictReader((DATA / "expected.csv").read_text().splitlines()))


def from_rows(*rows, micro_batches=1, **keys):
    return unit_costs(len(rows), micro_batches, [row.split() for row in rows], **keys)


@pytest.mark.parametrize("row", EXPECTED, ids=lambda row: f"{row['file']}-{row['transfer']}")
def test_files_and_generators_match_independent_evaluators(row):
    costs = {key: row[key] for key in ("forward", "input_grad", "weight_grad", "transfer")}
    keys = {"model__costs": costs, "pipeline__chunks": row["chunks"]}
    for schedule in (str(DATA / row["file"]), row["schedule"]):
        estimate = pipesim.estimate(
            unit_costs(row["ranks"], row["micro_batches"], schedule, **keys)
        )
        assert estimate.step_time_s == pytest.approx(float(row["makespan"]))
        assert ";".join(str(d.peak_in_flight) for d in estimate.devices) == row["peak_in_flight"]


@pytest.mark.parametrize("path", sorted(DATA.glob("with_comms/*.csv")), ids=lambda path: path.stem)
def test_a_file_with_its_own_sends_carries_the_tensors(path):
    scenario = tiny_lm(
        model__transformer__layers=8,
        batch={"seq": 3},
        parallel={},
        pipeline={"schedule": str(path)},
        training__steps=1,
    )
    assert pipesim.verify(scenario).verdict == "pass"


def test_a_send_leaves_where_the_file_puts_it():
    receiver = "1RECV_F0 1F0 1RECV_F1 1F1"
    prompt, late = "0F0 0SEND_F0 0F1 0SEND_F1", "0F0 0F1 0SEND_F0 0SEND_F1"
    keys = {"micro_batches": 2, "model__costs": {"forward": 1}}
    assert pipesim.estimate(from_rows(prompt, receiver, **keys)).step_time_s == 3
    assert pipesim.estimate(from_rows(late, receiver, **keys)).step_time_s == 4


def test_python_can_pass_the_actions_of_another_schedule():
    named = pipesim.estimate(unit_costs(3, 5, "zb-v"))
    by_rank = {rank: [None, *row] for rank, row in enumerate(named.setup.schedule.rows)}
    own = pipesim.estimate(unit_costs(3, 5, dict(reversed(by_rank.items()))))
    assert own.setup.schedule.rows == named.setup.schedule.rows


def test_the_old_dialect_reads_b_as_the_input_gradient():
    estimate = pipesim.estimate(from_rows("0F0 0BW0", "1F0 1B0 1W0"))
    assert estimate.step_time_s == 5
    assert "old dialect" in estimate.warnings[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0F0 0F1junk 0B0", "1F0 1B0"], r"row 1 \(rank 0\), cell 2: '0F1junk' is not an action"),
        (["0F0 0B0", "1F0 1F0 1B0"], r"row 2 \(rank 1\), cell 2: 1F0 is repeated from cell 1"),
        (["0F0 0B0", "1F0"], r"row 2 \(rank 1\), cell 1: 1B0 is missing"),
        (["0F0 0I0", "1F0 1B0"], r"row 1 \(rank 0\), cell 2: 0W0 is missing"),
        (["0B0 0F0", "1F0 1B0"], r"row 1 \(rank 0\), cell 1: 0B0 comes before 0F0 \(cell 2\)"),
        (["0F0 0W0 0I0", "1F0 1B0"], "cell 2: 0W0 comes before 0I0"),
        (["1F0 0F0 1B0 0B0"], "cell 1: 1F0 comes before 0F0"),
        (["0F0 0B0 0I0 0W0", "1F0 1B0"], "cell 3: 0I0 repeats a part of the full backward"),
        (["0F0 0B0 0F5", "1F0 1B0"], "cell 3: 0F5 is out of range"),
        (["0F0 1B0 0B0", "1F0"], "row 2 .* 1F0 is in the wrong row"),
        (["0F0 0B0", "2F0 2B0"], "no row has stage 1"),
        (["0F0 0B0", "", "1F0 1B0"], r"row 2 \(rank 1\): is empty"),
        (["0F0 0SEND_F0 0RECV_B0 0B0", "1F0 1B0 1SEND_B0"], "1RECV_F0 is missing"),
        (["0F0 0SEND_F0 0B0"], "0SEND_F0 has no partner"),
        (["0F0 0REDUCE_GRAD 0B0"], "cell 2: 0REDUCE_GRAD comes before 0B0"),
    ],
)
def test_the_validator_names_the_row_and_the_cell(rows, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.estimate(from_rows(*rows, parallel={}))


@pytest.mark.parametrize(
    ("first_row", "batch", "message"),
    [
        ("0F0 0B0 0B1", {}, "cell 3: 0F1 is missing"),
        ("0F0 0F0 0B0 0B1", {}, "cell 2: 0F0 is repeated"),
        ("0F0 0F1 0B0 0B1 0W1", {}, "cell 5: 0W1 repeats a part of the full backward"),
        ("0F0 0F1 0B0 0B1", {"batches_per_step": 8}, "has 2 of 8 micro-batches"),
    ],
)
def test_one_fault_does_not_change_how_the_rest_is_read(first_row, batch, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.estimate(from_rows(first_row, "1F0 1B0 1F1 1B1", batch=batch))


def test_a_file_of_too_many_rows_is_refused_before_it_is_parsed(tmp_path):
    (path := tmp_path / "long.csv").write_text("junk\n" * 2000)
    with pytest.raises(pipesim.ScenarioError, match="limit of 1024 rows"):
        pipesim.estimate(unit_costs(2, 1, str(path)))


def test_pytorchs_own_faulty_export_is_recognised():
    path = DATA / "1F1B_as_exported_p4_m6.csv"
    with pytest.raises(pipesim.ScenarioError, match=r"csv:4: row 4 .* F actions 1\.\.6"):
        pipesim.estimate(unit_costs(4, 6, str(path)))


def test_a_wait_across_rows_is_reported_as_its_cycle():
    with pytest.raises(pipesim.DeadlockError) as caught:
        pipesim.estimate(from_rows("0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1", micro_batches=2))
    assert caught.value.cycle == [
        "device 0 waits at 0B0 (stage 0's backward pass for micro-batch 0) for device 1 to run "
        "1B0 (stage 1's backward pass for micro-batch 0)",
        "device 1 waits at 1F1 (stage 1's forward pass for micro-batch 1) for device 0 to run "
        "0F1 (stage 0's forward pass for micro-batch 1)",
    ]


def test_two_sends_that_meet_deadlock_only_when_they_block():
    rows = (
        "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1",
        "1RECV_F0 1F0 1B0 1SEND_B0 1RECV_F1 1F1 1B1 1SEND_B1",
    )
    assert pipesim.estimate(from_rows(*rows, micro_batches=2)).step_time_s == 9
    with pytest.raises(pipesim.DeadlockError) as caught:
        pipesim.estimate(from_rows(*rows, micro_batches=2, runtime__sends="blocking"))
    assert [re.sub(r" \(.*?\)", "", link) for link in caught.value.cycle] == [
        "device 0 waits at 0SEND_F1 for device 1 to run 1RECV_F1",
        "device 1 waits at 1SEND_B0 for device 0 to run 0RECV_B0",
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf0F0,0B0\r\n1F0,1B0\r\n\r\n",
        "0F0,0B0\r\n1F0,1B0".encode("utf-16"),
        b'"0F0","0B0",,\n,1f0, 1b0 ,\n,,,\n',
        b"0F0,0B0\r1F0,1B0\r",
        b'"(0F0;0B0)OVERLAP_F_B";\r\n1F0;1B0\r\n',
        "0F0\t0B0\r\n1F0\t1B0".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_result(tmp_path, content):
    path = tmp_path / "ordre é.csv"
    path.write_bytes(content)
    assert pipesim.estimate(unit_costs(2, 1, str(path))).step_time_s == 6


def test_reading_a_file_takes_no_python_call_for_each_cell(tmp_path):
    def calls(micro_batches):
        named = pipesim.estimate(unit_costs(4, micro_batches, "zb-h1")).setup
        (path := tmp_path / "order.csv").write_text(to_csv(named.schedule))
        with cProfile.Profile(builtins=False) as profile:
            validated(read_csv(path), named.partition, micro_batches, trains=True)
        return pstats.Stats(profile).total_calls

    assert calls(8) >= calls(800)

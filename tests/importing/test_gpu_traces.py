"""Kernels on streams, a host that runs ahead, replicas, and clocks that differ."""

import json
from itertools import count

import pytest
from gpu_traces import Recorder, planted, write_traces

import pipesim
from pipesim.report.summary import advice

FORWARD_S = [0.010, 0.011, 0.010, 0.012]


@pytest.mark.parametrize(
    ("schedule", "devices", "micro_batches", "annotated"),
    [
        ("1f1b", 4, 8, False),
        ("gpipe", 4, 4, False),
        ("interleaved-1f1b", 2, 6, False),
        ("interleaved-1f1b", 2, 2, False),
        ("zb-v", 2, 4, True),
    ],
)
def test_the_planted_step_is_found(tmp_path, schedule, devices, micro_batches, annotated):
    job = planted(schedule, FORWARD_S, devices, micro_batches)
    step_s = write_traces(tmp_path, [job], annotated, skew_s=-7.3)
    imported = pipesim.import_job(tmp_path)
    costs = imported.scenario["model"]["costs"]
    assert imported.scenario["pipeline"] == job["pipeline"]
    assert imported.scenario["batch"] == job["batch"]
    for key, value in job["model"]["costs"].items():
        assert costs[key] == pytest.approx(value, rel=1e-3), key
    assert imported.replayed_step_time_s == pytest.approx(step_s, rel=1e-3)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_the_replica_with_the_slow_rank_is_replayed(tmp_path, schedule):
    healthy = planted(schedule, [0.01] * 3, 3, 6)
    slow = healthy | {"variation": {"slow_devices": {1: 2}}}
    step_s = write_traces(tmp_path, [healthy, slow], skew_s=0.25)
    imported = pipesim.import_job(tmp_path)
    assert imported.ranks == [1, 3, 5]
    assert imported.scenario["model"]["costs"]["slow_devices"] == {1: 2}
    assert imported.replayed_step_time_s == pytest.approx(step_s, rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_uneven_passes_do_not_make_gpipe_look_looped(tmp_path, seed):
    write_traces(tmp_path, [planted("gpipe", [0.01] * 2, 2, variation={"jitter": 0.4}, seed=seed)])
    assert pipesim.import_job(tmp_path).scenario["pipeline"] == {"schedule": "gpipe"}


def test_a_slow_data_loader_is_the_bottleneck(tmp_path):
    step_s = write_traces(tmp_path, [planted("1f1b", FORWARD_S, 4)], stall_s=0.2)
    estimate = pipesim.estimate(pipesim.import_job(tmp_path).scenario)
    assert estimate.step_time_s == pytest.approx(step_s, rel=1e-3)
    assert "data loader" in next(advice(estimate)).value
    for device in estimate.devices:
        assert device.busy_s + sum(vars(device.idle).values()) == pytest.approx(
            estimate.step_time_s
        )


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("missing", range(4))
def test_a_missing_rank_is_refused(tmp_path, schedule, missing):
    write_traces(tmp_path, [planted(schedule, FORWARD_S, 4, 4)])
    (tmp_path / f"rank-{missing}.json").unlink()
    with pytest.raises(pipesim.ScenarioError, match="every rank"):
        pipesim.import_job(tmp_path)


def test_an_annotated_pass_without_work_takes_no_time(tmp_path):
    write_traces(tmp_path, [planted("zb-v", FORWARD_S, 2, 4)], annotated=True)
    trace = json.loads((tmp_path / "rank-1.json").read_text())
    firsts = [each for each in trace["traceEvents"] if each["name"] == "PP:1F0"]
    for each in firsts:
        each["dur"] = 0
    (tmp_path / "rank-1.json").write_text(json.dumps(trace))
    forward_s = pipesim.import_job(tmp_path).stages[1].measured_forward_s
    assert forward_s == pytest.approx(FORWARD_S[1] * 3 / 4, rel=1e-3)


def test_an_all_to_all_that_only_nccl_annotates_is_no_send(tmp_path):
    write_traces(tmp_path, [planted("1f1b", FORWARD_S[:1], 1, 1)])
    expected = pipesim.import_job(tmp_path).scenario
    trace = json.loads((tmp_path / "rank-0.json").read_text())
    recorder = Recorder(1e9)
    recorder.ids, recorder.host_us = count(10_000), 500
    recorder.add("user_annotation", "nccl:all_to_all", 500, 4)
    recorder.launch(None, "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 600, 700)
    trace["traceEvents"] += recorder.events
    (tmp_path / "rank-0.json").write_text(json.dumps(trace))
    assert pipesim.import_job(tmp_path).scenario == expected


@pytest.mark.parametrize(("schedule", "devices"), [("1f1b", 4), ("interleaved-1f1b", 2)])
def test_long_work_before_the_pipeline_is_no_forward_pass(tmp_path, schedule, devices):
    job = planted(schedule, FORWARD_S, devices)
    step_s = write_traces(tmp_path, [job], stall_s=0.05)
    for path in tmp_path.iterdir():
        trace = json.loads(path.read_text())
        recorder = Recorder(1e9)
        recorder.ids = count(10_000)
        for step in range(2):
            recorder.host_us = start_us = step * step_s * 1e6 + 10
            recorder.launch("aten::zero_", "fill", start_us, start_us + 40_000)
            recorder.add("user_annotation", "enumerate(DataLoader)#next", recorder.host_us, 1)
        others = [each for each in trace["traceEvents"] if "DataLoader" not in each["name"]]
        path.write_text(json.dumps(trace | {"traceEvents": others + recorder.events}))
    imported = pipesim.import_job(tmp_path)
    assert imported.scenario["pipeline"] == job["pipeline"]
    assert imported.scenario["model"]["costs"]["forward"] == pytest.approx(FORWARD_S, rel=1e-3)
    assert imported.replayed_step_time_s == pytest.approx(step_s, rel=1e-3)

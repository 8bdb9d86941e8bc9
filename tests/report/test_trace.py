"""The trace against the rules of the Trace Event Format, as Perfetto applies them."""

import json
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
from scenario_kit import tiny_lm, unit_costs

import pipesim
from pipesim.schedule.catalogue import SCHEDULES


def nanoseconds(microseconds):
    return round(microseconds * 1000)


@pytest.fixture
def trace(tmp_path):
    def of(first, *others):
        first.save_trace(tmp_path / "trace.json", beside=others)
        events = defaultdict(list)
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
            events[event["ph"]].append(event)
        check_rules(events)
        return events

    return of


def check_rules(events):
    assert set(events) <= set("MXsfC")
    named = {(each["pid"], each["tid"]) for each in events["M"] if each["name"] == "thread_name"}
    assert len({tid for _, tid in named}) == len(named), "a tid is unique across processes"
    slices = defaultdict(list)
    for each in events["X"]:
        start = nanoseconds(each["ts"])
        slices[each["pid"], each["tid"]].append((start, start + nanoseconds(each["dur"])))
        assert each["pid"] > 0 and each["ts"] >= 0 and each["dur"] >= 0
    assert set(slices) <= named
    for track in slices.values():
        assert all(end <= start for (_, end), (start, _) in pairwise(sorted(track)))
    starts, ends = ({each["id"]: each for each in events[phase]} for phase in "sf")
    assert len(starts) == len(events["s"]) == len(events["f"])
    for flow, start in starts.items():
        end = ends[flow]
        assert (start["name"], start["cat"], "e") == (end["name"], end["cat"], end["bp"])
        assert start["ts"] < end["ts"]
        assert around(events, start) and around(events, end)
    assert all(type(value) is int for each in events["C"] for value in each["args"].values())


def around(events, point):
    """The name of the slice that an end of a flow binds to."""
    for each in events["X"]:
        if each["tid"] == point["tid"] and each["ts"] < point["ts"] < each["ts"] + each["dur"]:
            return each["name"]
    return None


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_keeps_the_rules(trace, schedule):
    estimate = pipesim.estimate(tiny_lm(pipeline__schedule=schedule))
    events = trace(estimate)
    last_us = max(each["ts"] + each["dur"] for each in events["X"])
    assert last_us == pytest.approx(estimate.step_time_s * 1e6, abs=1e-3)
    for device in estimate.devices:
        counters = [
            each["args"] for each in events["C"] if f"device {device.rank} " in each["name"]
        ]
        assert max(sum(each.values()) for each in counters) == device.peak_memory_bytes


def test_flows_join_the_passes_that_depend_on_each_other(trace):
    rows = [
        ["0F0", "0SEND_F0", "0F1", "0SEND_F1", "0RECV_B0", "0RECV_B1", "0B0", "0B1"],
        ["1RECV_F0", "1RECV_F1", "1F0", "1I0", "1SEND_B0", "1F1", "1B1", "1SEND_B1", "1W0"],
    ]
    events = trace(pipesim.estimate(unit_costs(2, 2, rows)))
    arrows = {
        (around(events, start), around(events, end))
        for start, end in zip(events["s"], events["f"], strict=True)
    }
    assert arrows == {("0F0", "1F0"), ("0F1", "1F1"), ("1I0", "0B0"), ("1B1", "0B1")}


def test_transfers_under_way_together_get_a_track_each(trace):
    events = trace(pipesim.estimate(unit_costs(2, 3, "gpipe", model__costs__transfer=2.5)))
    names = Counter(each["args"]["name"] for each in events["M"])
    assert (names["0 -> 1 link"], names["1 -> 0 link"]) == (3, 2)
    assert Counter(each["cat"] for each in events["X"])["transfer"] == 6


def test_a_tie_reduction_shows_on_each_holder(trace):
    events = trace(pipesim.estimate(tiny_lm(parallel__pipeline=4)))
    tracks = {each["tid"]: each["args"]["name"] for each in events["M"]}
    holders = [tracks[each["tid"]] for each in events["X"] if each["cat"] == "tie reduction"]
    assert holders == ["device 0 compute", "device 3 compute"]


def test_several_steps_share_a_trace(trace):
    events = trace(*(pipesim.estimate(unit_costs(2, 2, name=name)) for name in "ab"))
    processes = [each["args"]["name"] for each in events["M"] if each["name"] == "process_name"]
    assert processes == ["a", "b"]
    assert len({each["pid"] for each in events["X"]}) == 2

"""The named schedules against closed forms, published figures and the validator."""

import random

import numpy as np
import pytest
from scenario_kit import tiny_lm, unit_costs

import pipesim
from pipesim.schedule.csv_format import parse, to_csv
from pipesim.schedule.validate import validated

CHUNKED = ["interleaved-1f1b", "interleaved-zb", "looped-bfs"]
SYNCHRONOUS = [
    *("gpipe", "1f1b", "zb-h1", "lockstep", "zb-v", "dualpipe", "dualpipe-v", "auto"),
    *CHUNKED,
]

# Qi et al., "Zero Bubble Pipeline Parallelism" (2024): devices, micro-batches; profiled forward,
# input gradient, weight gradient and transfer in ms; the bubble rates of 1F1B and of ZB-1p.
PROFILED = [
    (8, 24, 18.522, 18.086, 9.337, 0.601, 0.2431, 0.1585),
    (8, 32, 18.513, 18.086, 9.331, 0.626, 0.1985, 0.1242),
    (8, 64, 18.546, 18.097, 9.321, 0.762, 0.1240, 0.0674),
    (16, 48, 11.347, 11.248, 8.132, 0.377, 0.2552, 0.1397),
    (16, 64, 11.307, 11.254, 8.101, 0.379, 0.2082, 0.1088),
    (16, 128, 11.325, 11.308, 8.109, 0.378, 0.1251, 0.0576),
]


def profiled(row, schedule, **keys):
    costs = dict(zip(("forward", "input_grad", "weight_grad", "transfer"), row[2:6], strict=True))
    return pipesim.estimate(unit_costs(*row[:2], schedule, model__costs=costs, **keys))


@pytest.mark.parametrize("row", PROFILED)
def test_1f1b_gives_the_published_bubble(row):
    assert round(profiled(row, "1f1b").bubble_fraction, 4) == row[6]


@pytest.mark.parametrize(
    "row", [PROFILED[0], *(pytest.param(r, marks=pytest.mark.slow) for r in PROFILED[1:])]
)
def test_auto_reaches_the_published_bubble_and_the_bound(row):
    p, m, forward, input_grad, weight_grad, transfer, _, bubble = row
    lean, roomy = (profiled(row, "auto", pipeline__max_in_flight=limit) for limit in (p, 2 * p))
    assert lean.bubble_fraction <= bubble + 1e-4
    bound = (p - 1) * (forward + transfer) + m * (forward + input_grad + weight_grad)
    assert roomy.step_time_s == pytest.approx(bound, rel=1e-3)
    assert (lean.peak_in_flight, roomy.peak_in_flight) <= (p, 2 * p)
    assert roomy.peak_in_flight <= 2 * p


def test_auto_reaches_the_bound_where_it_can_try_only_a_few_policies():
    auto = profiled((32, 256, 10.4, 10.2, 7.7, 0.46), "auto", pipeline__max_in_flight=64)
    assert auto.step_time_s == pytest.approx(31 * (10.4 + 0.46) + 256 * (10.4 + 10.2 + 7.7))


@pytest.mark.parametrize(
    ("schedule", "makespans"),
    [
        ("1f1b", (33, 429, 3261)),
        ("interleaved-1f1b", (57, 813, 6333)),
        ("zb-h1", (27, 399, 3135)),
        ("zb-v", (51, 783, 6207)),
    ],
)
def test_makespans_on_which_public_simulators_agree(schedule, makespans):
    sizes = [(4, 8), (16, 128), (64, 1024)]
    found = tuple(pipesim.estimate(unit_costs(*size, schedule)).step_time_s for size in sizes)
    assert found == makespans


def test_dualpipe_has_the_published_bubble_and_memory():
    # DeepSeek-V3, table 2: (p/2 - 1)(F&B + B - 3W) idle and p + 1 activations, where F&B = F + B.
    # A pair's forward is sent as soon as it is done here, which can only shorten the step.
    estimate = pipesim.estimate(unit_costs(8, 20, "dualpipe"))
    assert 20 * 3 < estimate.step_time_s <= 20 * 3 + (8 / 2 - 1) * (3 + 2 - 3)
    assert estimate.peak_in_flight == 8 + 1


@pytest.mark.parametrize("transfer", [0, 0.25])
def test_lockstep_cycles_last_as_long_as_the_busiest_device(transfer):
    costs = {"forward": [1, 5, 2], "transfer": transfer}
    route = unit_costs(2, 3, "lockstep", model__costs=costs, pipeline__placement=[0, 1, 0])
    assert pipesim.estimate(route).step_time_s == 1 + 5 + 5 + 5 + 2 + 4 * transfer


@pytest.mark.parametrize("seed", range(10))
def test_lockstep_matches_a_count_of_its_cycles_on_any_placement(seed):
    generator = np.random.default_rng(seed)
    placement = generator.permutation([0, 1, 2, *generator.integers(0, 3, seed % 4)]).tolist()
    last, count = len(placement) - 1, 1 + seed
    forward, backward = generator.integers(1, 9, (2, last + 1)).tolist()
    step_s = 0
    for cycle in range(count + 2 * last):
        busy_s, copy_s = [0, 0, 0], 0
        for stage, device in enumerate(placement):
            passes = (forward, stage, stage + 1), (backward, 2 * last - stage, stage - 1)
            for times_s, first_cycle, reader in passes:
                if 0 <= cycle - first_cycle < count:
                    busy_s[device] += times_s[stage]
                    if 0 <= reader <= last and placement[reader] != device:
                        copy_s = 2
        step_s += max(busy_s) + copy_s
    costs = {"forward": forward, "input_grad": backward, "transfer": 2}
    scenario = unit_costs(3, count, "lockstep", model__costs=costs, pipeline__placement=placement)
    assert pipesim.estimate(scenario).step_time_s == step_s


def test_a_blocking_send_adds_its_time_to_every_slot_of_gpipe():
    keys = {"model__costs__transfer": 0.5, "runtime__sends": "blocking"}
    slots = 8 + 4 - 1
    assert pipesim.estimate(unit_costs(4, 8, "gpipe", **keys)).step_time_s == 3 * slots + slots - 1


def test_lockstep_stashes_twice_as_deep_as_1f1b():
    estimate = pipesim.estimate(unit_costs(4, 12, "lockstep"))
    assert [device.peak_in_flight for device in estimate.devices] == [7, 5, 3, 1]


def test_bringing_a_free_head_back_costs_1f1b_nothing():
    costs = {"forward": [1, 1, 1, 1, 0], "input_grad": [2, 2, 2, 2, 0]}
    ring = unit_costs(4, 32, model__costs=costs, pipeline__placement=[0, 1, 2, 3, 0])
    assert pipesim.estimate(ring).step_time_s <= 1.05 * 3 * (32 + 3)


def random_layout(rng, schedule):
    devices = rng.choice([2, 4]) if schedule == "dualpipe" else rng.randint(1, 4)
    chunks = 2 if schedule in ("zb-v", "dualpipe", "dualpipe-v") else rng.randint(1, 3)
    stages = devices if schedule == "dualpipe" else devices * chunks
    return devices, chunks, stages, rng.randint(1, 3 * devices + 2)


@pytest.mark.parametrize("sends", ["async", "blocking"])
@pytest.mark.parametrize("schedule", sorted(set(SYNCHRONOUS) - {"auto"}))
def test_any_micro_batch_count_gives_a_sound_schedule(schedule, sends):
    rng = random.Random(schedule + sends)
    for _ in range(12):
        devices, chunks, stages, count = random_layout(rng, schedule)
        scenario = unit_costs(
            devices, count, schedule, pipeline__chunks=chunks, runtime__sends=sends
        )
        estimate = pipesim.estimate(scenario)
        assert sum(device.busy_s for device in estimate.devices) == 3 * stages * count
        if schedule != "dualpipe":  # a file holds each stage once
            rows = [line.split(",") for line in to_csv(estimate.setup.schedule).splitlines()]
            validated(parse(rows), estimate.setup.partition, count, trains=True)


@pytest.mark.parametrize("schedule", SYNCHRONOUS)
def test_every_synchronous_schedule_passes_parity_on_a_tied_model(schedule):
    rng = random.Random(schedule)
    for _ in range(3):
        devices, chunks, stages, count = random_layout(rng, schedule)
        split = [
            rng.randint(0 if 0 < stages - 1 in (s, s + stages - 1) else 1, 2) for s in range(stages)
        ]
        split[-1] += not any(split)
        scenario = tiny_lm(
            model__transformer__layers=sum(split),
            model__dropout=0.1,
            parallel__pipeline=devices,
            batch={"micro_batch_size": 1, "batches_per_step": count, "seq": 3},
            pipeline={"schedule": schedule, "chunks": chunks, "split": split},
            training={"optimizer": "sgd", "steps": 1, "recompute": rng.choice(["none", "full"])},
        )
        assert pipesim.verify(scenario).verdict == "pass", scenario


@pytest.mark.parametrize("seed", range(6))
def test_auto_is_never_worse_than_a_named_schedule_within_the_limit(seed):
    rng = np.random.default_rng(seed)
    chunks, limit = 1 + seed % 2, int(rng.integers(3, 9))
    costs = {
        key: rng.uniform(0.5, 2, 3 * chunks).tolist()
        for key in ("forward", "input_grad", "weight_grad")
    }

    def estimate(schedule, **keys):
        keys |= {"model__costs": costs | {"transfer": 0.1}, "pipeline__chunks": chunks}
        return pipesim.estimate(unit_costs(3, 6, schedule, **keys))

    auto = estimate("auto", pipeline__max_in_flight=limit)
    assert auto.peak_in_flight <= limit
    for name in ["1f1b", "gpipe", "zb-h1", *CHUNKED, *["zb-v", "dualpipe-v"] * (chunks == 2)]:
        rival = estimate(name)
        assert rival.peak_in_flight > limit or auto.step_time_s <= rival.step_time_s


def test_auto_keeps_within_the_memory_of_the_devices():
    scenario = tiny_lm(
        parallel__pipeline=4, batch={"micro_batch_size": 64, "batches_per_step": 8, "seq": 64}
    )
    full = pipesim.estimate(scenario | {"pipeline": {"schedule": "1f1b"}})
    first = full.devices[0]
    memory = first.peak_memory_bytes - 0.2 * first.peak_by_kind_bytes["activations"]
    scenario["hardware"] = {"device": {"preset": "h100-sxm", "memory": memory, "reserved": 0}}
    assert not pipesim.estimate(scenario).fits
    assert pipesim.estimate(scenario | {"pipeline": {"schedule": "auto"}}).fits

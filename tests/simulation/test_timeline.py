"""What must hold of any timeline, over seeded random scenarios."""

import dataclasses
import random
from itertools import pairwise

import numpy as np
import pytest
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim.engine.simulate import simulate
from pipesim.engine.workload import Workload
from pipesim.program.costs import Phase
from pipesim.program.lowering import lower
from pipesim.schedule.catalogue import SCHEDULES

FIXED = [name for name in SCHEDULES if name != "auto"]


def random_scenario(seed):
    rng = random.Random(seed)
    return tiny_lm(
        seed=seed,
        model__transformer__layers=8,
        batch__batches_per_step=rng.randint(1, 9),
        parallel={"pipeline": rng.choice([2, 4]), "data": rng.choice([1, 2])},
        pipeline__schedule=FIXED[seed % len(FIXED)],
        hardware__link=f"{rng.choice([0.01, 1, 100])} GB/s",
        training__clip_grad_norm=rng.choice([None, 1.0]),
        runtime={"sends": rng.choice(["async", "blocking"]), "overlap": rng.random() < 0.5},
        variation={"jitter": rng.choice([0, 0.2]), "trials": 2},
    )


@pytest.fixture(params=range(2 * len(FIXED)))
def scenario(request):
    return random_scenario(request.param)


def test_the_account_adds_up_and_no_device_does_two_things_at_once(scenario):
    estimate = pipesim.estimate(scenario)
    timeline = estimate.timeline
    for device, tasks in zip(estimate.devices, estimate.setup.program.device_tasks, strict=True):
        assert np.all(timeline.start_s[tasks][1:] >= timeline.end_s[tasks][:-1])
        causes_s = dataclasses.astuple(device.idle)
        assert min(causes_s) >= -1e-15
        assert device.busy_s + sum(causes_s) == pytest.approx(estimate.step_time_s)
    path = estimate.critical_path
    assert path[0].start_s == 0
    assert path[-1].end_s == pytest.approx(estimate.step_time_s)
    assert all(earlier.end_s <= later.start_s for earlier, later in pairwise(path))


def test_memory_returns_to_its_base(scenario):
    for device in pipesim.estimate(scenario).devices:
        activations = device.memory.bytes_by_kind["activations"]
        assert activations[0] == activations[-1] == 0 < activations.max()


def test_a_faster_link_or_device_never_slows_a_fixed_schedule(scenario):
    step_s = pipesim.estimate(scenario).step_time_s
    for keys in ({"hardware__link": "1 TB/s"}, {"variation__slow_devices": {1: 0.5}}):
        assert pipesim.estimate(with_keys(scenario, **keys)).step_time_s <= step_s


@pytest.mark.parametrize("seed", range(0, 22, 3))
def test_the_same_seed_gives_the_same_result(seed):
    first, second = (pipesim.run(random_scenario(seed)).to_json() for _ in range(2))
    assert first == second


def test_idle_time_is_put_down_to_its_cause():
    costs = {"forward": [1, 3], "input_grad": [1, 3], "transfer": 0.5}
    first, last = pipesim.estimate(unit_costs(2, 4, model__costs=costs)).devices
    assert (last.idle.warm_up_s, last.idle.transfer_s, last.idle.cool_down_s) == (1, 0.5, 1.5)
    assert (first.idle.warm_up_s, first.idle.transfer_s) == (5.5, 2)
    assert (first.idle.slower_stage_s, first.idle.cool_down_s) == (3.5, 8)


def test_a_slow_device_sets_the_pace_and_jitter_spreads_it():
    slow = unit_costs(4, 16, variation={"slow_devices": {3: 2}})
    assert pipesim.estimate(slow).step_time_s == 3 * 3 + 16 * 6
    estimate = pipesim.estimate(unit_costs(4, 16, variation={"jitter": "10%"}))
    spread = estimate.step_time_spread
    assert 57 < spread.min_s <= estimate.step_time_s <= spread.max_s < 57 * 1.2
    assert spread.deviation_s > 0


def test_transfers_queue_on_a_link_but_not_on_their_latency():
    def arrivals(links):
        columns = ([0, 1], [2, 3], links, [5.0, 5.0], [10.0, 10.0])
        workload = Workload(np.array([0, 2, 4]), np.ones(4), *map(np.array, columns))
        return simulate(workload).arrival_s.tolist()

    assert arrivals([0, 0]) == [16, 21]
    assert arrivals([0, 1]) == [16, 17]


def test_collectives_entered_in_different_orders_deadlock():
    setup = pipesim.estimate(unit_costs(2, 1)).setup
    a, b = (Phase("reduce_tie", (0, 1), (name,)) for name in "AB")
    program = lower(setup.schedule, [[a, b], [b, a]], setup.partition, setup.layout.costs)
    with pytest.raises(pipesim.DeadlockError, match="weight A waits for device 1 to enter"):
        program.run()

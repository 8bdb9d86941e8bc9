"""Today's hardware: NVLink domains of 72, all-to-alls, and power limits."""

import pytest
from scenario_kit import tiny_lm

import pipesim
from pipesim.hardware.cluster import Cluster
from pipesim.hardware.device import find_device
from pipesim.hardware.kernels import tensor_core_share
from pipesim.ops.base import Kernel
from pipesim.parallel.mesh import Mesh


def cluster(device="gb200", **sizes):
    device = find_device(device, "")
    return Cluster((device,) * sizes.get("pp", 1), device.devices_per_node, Mesh(**sizes))


@pytest.mark.parametrize("expert", [16, 32, 64])
def test_no_expert_group_is_cut_by_a_rack(expert):
    racks = cluster(dp=256, pp=4, ep=expert)
    assert {racks.ring("ep", rank).nodes for rank in range(4)} == {1}


def test_a_group_larger_than_a_rack_crosses_the_network():
    assert cluster(dp=128, ep=128).ring("ep", 0).nodes == 2


def test_small_pipeline_ranks_share_a_rack():
    racks = cluster(tp=4, dp=4, pp=8)
    crossings = [racks.between(rank, rank + 1).crosses_nodes for rank in range(7)]
    assert crossings == [False, False, False, True, False, False, False]


def test_a_host_is_filled_in_rank_order_even_if_that_cuts_a_group():
    assert cluster("h100-sxm", tp=6, dp=4).ring("tp", 0).nodes == 2


def test_a_power_limit_is_a_share_of_the_presets():
    assert find_device("h100-sxm", "").power_share == 1
    assert find_device({"preset": "h100-sxm", "power": "350 W"}, "").power_share == 0.5


def test_an_all_to_all_is_slower_than_a_ring_that_moves_as_much():
    for device in ("h100-sxm", "b200"):
        ring = cluster(device, dp=8, ep=8).ring("ep", 0)
        assert 1.2 < ring.time_s("all_to_all", 2**29) / ring.time_s("all_gather", 2**29) < 1.5


def test_throttling_spares_attention_that_waits_for_its_softmax():
    attention = Kernel("attention", 1e12, 1e6, "bf16", (1, 32, 8192, 128))
    hopper, blackwell = (
        tensor_core_share(attention, find_device(each, ""), "flash") for each in ("h200", "b200")
    )
    assert 1 > hopper > 0.5 > blackwell > 0


@pytest.mark.parametrize(("preset", "warns"), [("tpu-v5p", True), ("h100-sxm", False)])
def test_a_power_limit_that_can_change_nothing_gets_a_warning(preset, warns):
    result = pipesim.estimate(tiny_lm(hardware__device={"preset": preset, "power": "300 W"}))
    assert any("`power`" in each for each in result.warnings) == warns

"""How memory grows with the micro-batches, against torch.distributed.pipelining on two ranks."""

import json
import subprocess
import sys

import pytest

import pipesim

ROWS, WIDTH, OUTPUTS = 256, 64, 512
FEW, MANY = 24, 48


def peak_bytes(rank, micro_batches, return_outputs):
    """Of all that one step allocates, its receive buffers included."""
    import torch
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    module = torch.nn.Linear(WIDTH, OUTPUTS if rank else WIDTH)
    x, target = (torch.ones(micro_batches * ROWS, width) for width in (WIDTH, OUTPUTS))
    with torch.profiler.profile(profile_memory=True) as profile:
        stage = PipelineStage(module, rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, micro_batches, loss_fn=lambda y, t: (y - t).square().mean())
        inputs = {"target": target} if rank else {}
        schedule.step(*[x][rank:], **inputs, return_outputs=return_outputs)
    events = (
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    )
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def estimated_bytes(rank, micro_batches, return_outputs):
    layers = [{"name": f"to{width}", "op": "linear", "width": width} for width in (WIDTH, OUTPUTS)]
    scenario = {
        "model": {"inputs": {"x": {"shape": [WIDTH]}}, "layers": layers},
        "batch": {"micro_batch_size": ROWS, "batches_per_step": micro_batches},
        "hardware": {"device": "cpu"},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "sgd", "loss": "squared_error"},
        "runtime": {"framework": "pytorch", "return_outputs": return_outputs},
    }
    return pipesim.estimate(scenario).devices[rank].peak_memory_bytes


def growth(peak, rank):
    return [peak(rank, MANY, returns) - peak(rank, FEW, returns) for returns in (True, False)]


@pytest.mark.torch
def test_each_further_micro_batch_takes_what_it_takes_in_pytorch(tmp_path):
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in (0, 1)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    for rank, process in enumerate(ranks):
        real = json.loads(process.communicate(timeout=300)[0])
        assert growth(estimated_bytes, rank) == pytest.approx(real, rel=0.01)


if __name__ == "__main__":
    import os

    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    own_rank, store = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{store}", rank=own_rank, world_size=2)
    print(growth(peak_bytes, own_rank))
    dist.destroy_process_group()

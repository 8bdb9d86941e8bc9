"""Profiles a real gloo pipeline whose blocks sleep: `python traced_pipeline.py FOLDER CASES`.

CASES is JSON: by name, the schedule's class, each stage's blocks, and what else differs.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import pipelining

FORWARD_S = 0.025
MICRO_BATCHES = 4
RANKS = 2


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, time_s):
        time.sleep(time_s)
        ctx.time_s = time_s
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(2 * ctx.time_s)
        return gradient, None


class Stage(torch.nn.Linear):
    def __init__(self, blocks, slowdown):
        super().__init__(8, 8)
        self.blocks, self.time_s = blocks, FORWARD_S * slowdown

    def forward(self, x):
        x = super().forward(x)
        for _ in range(self.blocks):
            x = Block.apply(x, self.time_s)
        return x


def profile(rank, path, schedule, blocks, slowdowns=(1, 1), stall_s=0.0, rounds=1, warm=True):
    is_v = schedule in ("ScheduleZBVZeroBubble", "ScheduleDualPipeV")
    own = [rank, len(blocks) - 1 - rank] if is_v else range(rank, len(blocks), RANKS)
    modules = [Stage(blocks[index], slowdowns[rank]) for index in own]
    stages = [
        pipelining.PipelineStage(module, index, len(blocks), torch.device("cpu"))
        for module, index in zip(modules, own, strict=True)
    ]
    runner = getattr(pipelining, schedule)(
        stages if stages[1:] else stages[0], MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD([p for each in modules for p in each.parameters()], lr=0.01)

    def collate(rows):
        time.sleep(stall_s * (rank == 0))
        return torch.stack(rows)

    batches = iter(torch.utils.data.DataLoader(torch.ones(99, 8), 8, collate_fn=collate))

    def step():
        optimizer.zero_grad()
        batch = next(batches)
        for _ in range(rounds):
            runner.step(*[batch] * (0 in own), target=batch if len(blocks) - 1 in own else None)
        optimizer.step()

    if warm:
        step()
    every_step = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1) if warm else None
    with torch.profiler.profile(schedule=every_step) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    dist.barrier()


def main(rank, folder, cases):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for name, case in cases.items():
        (folder / name).mkdir(exist_ok=True)
        profile(rank, folder / name / f"rank{rank}.json", **case)
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = (Path(sys.argv[1]).absolute(), json.loads(sys.argv[2]))
    torch.multiprocessing.start_processes(main, arguments, RANKS, start_method="fork")

"""A tied language model on PyTorch's pipeline schedules, with a bug that is easy to make.

    python train.py --single
    torchrun --nproc-per-node 2 train.py [--mend]

Nothing warns, and the loss falls. But each rank has its own copy of the tied weight,
and nothing adds up their gradients. `--mend` does.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import cross_entropy

torch.manual_seed(0)
embed, head = nn.Embedding(100, 32), nn.Linear(32, 100, bias=False)
embed.weight = head.weight
blocks = [nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.1)) for _ in range(2)]
model = nn.Sequential(embed, *blocks, head)
batches = torch.randint(100, (1000, 2, 64))

if single := "--single" in sys.argv:
    part = model
else:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    part = model[2:] if rank else model[:2]
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, cross_entropy)

optimizer = torch.optim.AdamW(part.parameters())
for tokens, targets in batches:
    optimizer.zero_grad()
    if single:
        cross_entropy(model(tokens), targets).backward()
    elif rank == 0:
        schedule.step(tokens)
    else:
        schedule.step(target=targets)
    if "--mend" in sys.argv:
        dist.all_reduce(embed.weight.grad)
    optimizer.step()

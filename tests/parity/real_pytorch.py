"""Runs torch.distributed.pipelining on gloo over loopback, and saves what each rank has.

    python real_pytorch.py FOLDER RANKS

FOLDER/cases.json lists the runs, and FOLDER has the weights and data that they start from.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed import pipelining

LAYERS = ["embed", "fc0", "fc1", "head"]


class Part(nn.Module):
    """Some of: an embedding, two dense layers, and a head that is tied to the embedding."""

    def __init__(self, names, weights, three_holders):
        super().__init__()
        self.names, self.three_holders = names, three_holders
        for name in names:
            self.add_module(name, module := nn.Module())
            module.weight = weights[f"{name}.weight" if name.startswith("fc") else "table"]
            if name.startswith("fc"):
                module.bias = weights[f"{name}.bias"]
            if name == "fc0" and three_holders:
                module.table = weights["table"]

    def forward(self, x):
        for name in self.names:
            module = getattr(self, name)
            if name == "embed":
                x = nn.functional.embedding(x, module.weight)
            elif name == "head":
                x = x @ module.weight.T
            else:
                x = nn.functional.silu(nn.functional.linear(x, module.weight, module.bias))
            if name == "fc0" and self.three_holders:
                x = x + torch.softmax(x @ module.table.T, -1) @ module.table
        return x


def mean_loss(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def start(folder, case):
    dtype = getattr(torch, case["dtype"])
    stored = load_file(folder / "weights.safetensors")
    weights = {name: nn.Parameter(value.to(dtype)) for name, value in stored.items()}
    data = np.load(folder / "data.npz")
    return weights, torch.from_numpy(data["tokens"]), torch.from_numpy(data["target"])


def save(parts, path):
    named = [pair for part in parts for pair in part.named_parameters(remove_duplicate=False)]
    tensors = {f"weight/{name}": value.detach().clone() for name, value in named}
    save_file(tensors | {f"grad/{name}": value.grad.clone() for name, value in named}, path)


def run_unsplit(folder, case):
    weights, tokens, target = start(folder, case)
    model = Part(LAYERS, weights, case.get("three_holders"))
    mean_loss(model(tokens), target).backward()
    if case.get("clip"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    save([model], folder / case["name"] / "reference.safetensors")


def run_case(folder, case, rank, ranks):
    weights, tokens, target = start(folder, case)
    is_v, count = case.get("schedule") == "zb-v", case["micro_batches"]
    groups = np.array_split(LAYERS, 2 * ranks if is_v else ranks)
    own = [rank, len(groups) - 1 - rank] if is_v else [rank]
    if case.get("own_start") and rank == ranks - 1:
        nn.init.normal_(weights["table"], std=0.3)
    parts = [Part(groups[index].tolist(), weights, case.get("three_holders")) for index in own]
    if case.get("divide_each_stage") and rank < ranks - 1:
        parts[0].register_forward_hook(lambda _, __, y: y / count + (y - y / count).detach())
    stages = [
        pipelining.PipelineStage(part, index, len(groups), torch.device("cpu"))
        for part, index in zip(parts, own, strict=True)
    ]
    kind = pipelining.ScheduleZBVZeroBubble if is_v else pipelining.Schedule1F1B
    scales = case.get("scale_grads", True)
    rounds = case.get("rounds", 1)
    schedule = kind(
        stages if is_v else stages[0],
        count // rounds,
        loss_fn=lambda logits, target: mean_loss(logits, target) / rounds,
        scale_grads=scales,
    )
    for inputs, targets in zip(tokens.chunk(rounds), target.chunk(rounds), strict=True):
        schedule.step(*[inputs][: 0 in own], target=targets if len(groups) - 1 in own else None)

    pairs = [[0, other] for other in case.get("in_pairs", [])]
    for members in filter(None, pairs or [case.get("reduce_over")]):
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(weights["table"].grad, group=group)
            weights["table"].grad /= len(members) if case.get("average") else 1
    parameters = list(parts[0].parameters())
    if case.get("clip") == "per-stage":
        nn.utils.clip_grad_norm_(parameters, 0.01)
    elif case.get("clip"):
        counted = [p for p in parameters if case["clip"] == "per-copy" or rank < ranks - 1]
        square = sum((p.grad.float().square().sum() for p in counted), torch.zeros(()))
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(parameters, 0.01, square.sqrt())
    save(parts, folder / case["name"] / f"rank{rank}.safetensors")


def run_rank(rank, ranks, folder):
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), ranks, rank)
    for case in json.loads((folder / "cases.json").read_text()):
        (folder / case["name"]).mkdir(exist_ok=True)
        run_case(folder, case, rank, ranks)
        if rank == 0:
            run_unsplit(folder, case)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = int(sys.argv[2]), Path(sys.argv[1])
    torch.multiprocessing.start_processes(run_rank, arguments, arguments[0], start_method="fork")

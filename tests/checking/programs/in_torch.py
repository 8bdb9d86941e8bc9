"""python in_torch.py LAYOUT [OPTION...]: training and inference with PyTorch's own tools."""

import inspect
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from common import OPTIONS, WIDTH, Model, batches, loss_of, on_ranks
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.tensor import Replicate, Shard, init_device_mesh
from torch.distributed.tensor import parallel as tp
from torch.utils.checkpoint import checkpoint

CPU = torch.device("cpu")


def optimizer_for(model):
    weights = list(model.parameters())
    if "left-out" in OPTIONS and (not dist.is_initialized() or dist.get_rank()):
        del weights[-3]
    return torch.optim.AdamW(weights, lr=2e-3 if "fast" in OPTIONS else 1e-3)


def train(model, data, micro_batches=1):
    optimizer = optimizer_for(model)
    for step, (tokens, targets) in enumerate(data):
        if "resumed" in OPTIONS and step == 2:
            optimizer = optimizer_for(model)
        for part, wanted in zip(
            tokens.chunk(micro_batches), targets.chunk(micro_batches), strict=True
        ):
            with torch.autocast("cpu", enabled="autocast" in OPTIONS):
                logits = model(part)
            (loss_of(logits, wanted) / (1 if "undivided" in OPTIONS else micro_batches)).backward()
        if "local-clip" in OPTIONS:
            shards = [each.grad.to_local() for each in model.parameters()]
            factor = 0.1 / nn.utils.get_total_norm(shards)
            torch._foreach_mul_(shards, factor)
        elif "clip" in OPTIONS:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if "one-row" in OPTIONS:
            model.blocks[0].up.weight.grad[5, 7] *= -30
        optimizer.step()
        if "uncleared" not in OPTIONS:
            optimizer.zero_grad()


def single():
    train(torch.compile(Model()), batches())


def accumulated():
    train(Model(), batches(), 4)


def busy():
    """Layers called one by one and recomputed, two optimizers, a loader, evaluation in between."""
    model = Model()
    groups = [[w for w in model.parameters() if w.dim() == rank] for rank in (1, 2)]
    optimizers = [torch.optim.AdamW(group, lr=1e-3) for group in groups]
    scaler = torch.amp.GradScaler("cpu")
    data = list(islice(batches(), 2))
    for tokens, targets in torch.utils.data.DataLoader(data, None, num_workers=1):
        with torch.no_grad():
            model.head(model.embed(tokens))
        x = model.embed(tokens)
        for block, is_reentrant in zip(model.blocks, (True, False), strict=True):
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        scaler.scale(loss_of(model.head(model.norm(x)), targets)).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()


def data_parallel(rank):
    model = nn.parallel.DistributedDataParallel(Model())
    model.require_backward_grad_sync = "no-sync" not in OPTIONS
    train(model, batches(0 if "same-data" in OPTIONS else rank, 2), 2)


def adversarial(rank=0):
    """Two models with the same names, whose optimizers take turns, and a scalar in neither."""
    torch.manual_seed(0)
    maker, judge = (nn.Sequential(nn.Linear(16, size), nn.Tanh()) for size in (16, 4))
    gain, count = (
        nn.Parameter(torch.ones(())),
        dist.get_world_size() if dist.is_initialized() else 1,
    )
    gains = [gain] if OPTIONS & {"gain", "own-gain"} else []
    optimizers = [torch.optim.Adam(w) for w in (judge.parameters(), [*maker.parameters(), *gains])]
    for turn, noise in enumerate(torch.randn(4, 8, 16)):
        optimizer = optimizers[(turn + ("maker-first" in OPTIONS)) % 2]
        optimizer.zero_grad()
        judge(gain * maker(noise.chunk(count)[rank])).square().mean().backward()
        for weight in optimizer.param_groups[0]["params"] if count > 1 else ():
            if not (weight is gain and "own-gain" in OPTIONS):
                dist.all_reduce(weight.grad.div_(count))
        if not (rank and turn and "stops" in OPTIONS):
            optimizer.step()


def alone_adversarial():
    adversarial()


def batch_normed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 4))
    optimizer = optimizer_for(model)
    for x in torch.randn(3, 8, 16):
        y = checkpoint(model, x, use_reentrant=False) if "recomputed" in OPTIONS else model(x)
        y.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fully_sharded(rank):
    model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if "bf16" in OPTIONS else None)
    for part in (*model.blocks, model):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=policy)
    if "unaveraged" in OPTIONS:
        model.blocks[1].set_force_sum_reduction_for_comms(True)
        model.blocks[1].set_gradient_divide_factor(1.0)
    train(model, batches(rank, mesh.size()), 2)


def sharded_by_tensor():
    """The MLPs' norms work on parts of the sequence, so their gradients are partial sums."""
    model, mesh = Model(), init_device_mesh("cpu", (2,))
    for block in model.blocks:
        plan = {name: tp.ColwiseParallel() for name in "qkv"} | {
            "out": tp.RowwiseParallel(),
            "up": tp.ColwiseParallel(input_layouts=Shard(1)),
            "down": tp.RowwiseParallel(),
            "norm2": tp.SequenceParallel(use_local_output=True),
        }
        if "plain-norm" in OPTIONS:
            del plan["norm2"]
        tp.parallelize_module(block, mesh, plan)
        split = tp.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        )
        block.norm2.register_forward_pre_hook(
            lambda _, inputs, split=split: split._prepare_input_fn(inputs, mesh), prepend=True
        )
    return model


def tensor_parallel(rank):
    train(sharded_by_tensor(), batches())


def stage_of(rank):
    model = Model()
    if "swapped" in OPTIONS:
        model.blocks = model.blocks[::-1]
    if "no-norm" in OPTIONS:
        model.head.norm, model.norm = model.norm, nn.Identity()
    if "unloaded" in OPTIONS:
        model.head.weight = nn.Parameter(torch.zeros_like(model.embed.weight))
    return nn.Sequential(*(model.layers()[2:] if rank else model.layers()[:2]))


def frozen():
    model = Model(tied=False)
    nn.ModuleList(model.layers()[:2]).requires_grad_(False)
    train(model, batches())


def frozen_stage(rank):
    """The first rank has nothing to train, and so no optimizer."""
    layers = Model(tied=False).layers()
    module = (
        nn.Sequential(*layers[2:]) if rank else nn.Sequential(*layers[:2]).requires_grad_(False)
    )
    optimizer = optimizer_for(module) if rank else None
    for tokens, targets in batches():
        hidden = torch.empty(*tokens.shape, WIDTH) if rank else module(tokens)
        dist.broadcast(hidden, 0)
        if optimizer:
            loss_of(module(hidden), targets).backward()
            optimizer.step()
            optimizer.zero_grad()


def spawned_rank(rank, store):
    """Unlike a forked one, it has no RANK in its environment."""
    dist.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    data_parallel(rank)


def spawned():
    torch.multiprocessing.spawn(spawned_rank, (Path(tempfile.mkdtemp(), "store"),), 2)


def traced_pipeline(rank):
    example = next(batches())[0][:2]
    split = {"blocks.1": pipelining.SplitPoint.BEGINNING}
    stage = pipelining.pipeline(Model(), (example,), split_spec=split).build_stage(rank, CPU)
    schedule = pipelining.ScheduleGPipe(stage, 4, loss_of)
    optimizer = optimizer_for(stage.submod)
    for tokens, targets in batches():
        schedule.step(target=targets) if rank else schedule.step(tokens)
        dist.all_reduce(stage.submod.get_parameter(["embed.weight", "head.weight"][rank]).grad)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def infer():
    Model().eval()(next(batches())[0])


@torch.no_grad()
def pipelined_inference(rank):
    module = stage_of(rank).eval()
    if "rounded" in OPTIONS and not rank:
        module.register_forward_hook(lambda *call: call[2].round(decimals=1))
    schedule = pipelining.ScheduleGPipe(pipelining.PipelineStage(module, rank, 2, CPU), 4)
    schedule.step() if rank else schedule.step(next(batches())[0])


@torch.no_grad()
def vocabulary_parallel_inference(rank):
    model = sharded_by_tensor().eval()
    model.head.weight = nn.Parameter(model.embed.weight.chunk(2)[rank].clone())
    if "scaled" in OPTIONS and rank:
        model.head.register_forward_hook(lambda *call: 1.01 * call[2])
    model(next(batches())[0])


if __name__ == "__main__":
    layout = globals()[sys.argv[1]]
    if not inspect.signature(layout).parameters:
        layout()
    else:
        on_ranks(layout, 4 if "four" in OPTIONS else 2)

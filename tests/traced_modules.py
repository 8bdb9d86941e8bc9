"""Modules as users write them, and plain PyTorch to hold pipesim's answers against."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

VOCAB, WIDTH, SEQ = 23, 16, 6
TOKENS = {"tokens": {"shape": [SEQ], "dtype": "int"}}
FEATURES = {"x": {"shape": [WIDTH]}}


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in parts)
        rate = self.dropout.p * self.training
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class Tangled(nn.Module):
    """A tie, a reused block and a skip."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = skip = self.embed(tokens) + torch.arange(SEQ)[:, None].sin()
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x)
        return self.head(x + skip) / WIDTH


class OwnLoss(Tangled):
    def forward(self, tokens, *, labels):
        logits = super().forward(tokens)
        return {"logits": logits, "loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Halved(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Awkward(nn.Module):
    """No list, a write through an alias made in an earlier stage, and much else."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.unused, self.gain = nn.Linear(2, 2), nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", torch.linspace(-1, 1, WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.second.bias.requires_grad_(False)

    def forward(self, x):
        self.calls += 1
        kept = self.first(x)
        alias = kept[:, :4]
        y = F.relu(self.second(kept * 2 + self.offset), inplace=True)
        alias.mul_(3)
        alias[:, 0] = 0.5
        with torch.no_grad():
            scale = y.abs().amax(-1, keepdim=True) + 1
        y = Halved.apply(y / scale) + y.detach() * torch.tensor([0.5] * WIDTH, device=x.device)
        top, places = y.topk(2)
        self.last = y
        return (self.third(y + kept) * self.gain)[:, [0, 3, 1]] + top[:, :1] + places[:, 1:]


@dataclass
class Pair:
    total: torch.Tensor
    parts: tuple


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens, x, scale=2.0):
        mask = (tokens == 0) & (torch.arange(SEQ, device=x.device) > 0)
        hidden = self.encoder(self.embed(tokens) + x[:, None], src_key_padding_mask=mask)
        hidden, _ = self.memory(hidden)
        return Pair(hidden.sum(1) * scale, (hidden[:, 0], hidden.argmax(-1)))


def convolutions():
    def block(channels):
        return nn.Sequential(nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))

    return nn.Sequential(block(3), block(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))


class Gate(nn.Linear):
    def forward(self, x):
        if self.weight.sum() > 0:
            return super().forward(x)
        return x


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH), Gate(WIDTH, WIDTH)])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def scenario(module, inputs=TOKENS, pipeline_ranks=2, trains=True, **sections):
    training = {"training": {"optimizer": "sgd", "lr": 0.1, "steps": 3}} if trains else {}
    return {
        "model": {"module": module, "inputs": inputs},
        "batch": {"micro_batch_size": 2, "batches_per_step": 4},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": pipeline_ranks},
        **training,
    } | sections


def train(module, data, steps, samples, lr, pick=lambda result: result):
    """The losses and the final weights of plain SGD on a copy."""
    module = copy.deepcopy(module)
    optimizer, losses = torch.optim.SGD(module.parameters(), lr), []
    for step in range(steps):
        rows = {n: torch.from_numpy(x[step * samples :][:samples]) for n, x in data.items()}
        target = rows.pop("target", None)
        loss = pick(module(**rows))
        if target is not None:
            loss = F.cross_entropy(loss.flatten(0, -2), target.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: each.detach().numpy() for name, each in module.named_parameters()}


def token_rows(*names, rows=24, seq=SEQ, vocab=VOCAB):
    generator = np.random.default_rng(0)
    return {name: generator.integers(vocab, size=(rows, seq)) for name in names}


def saved(folder, data):
    np.savez(folder / "data.npz", **data)
    return {"micro_batch_size": 2, "batches_per_step": 4, "data": str(folder / "data.npz")}


def train_exported(text, module, data):
    """On one rank: three steps, and then the module's tensors that this rank holds."""
    plan = {}
    exec(compile(text, "planned.py", "exec"), plan)
    job, samples = plan["Job"](module), plan["MICRO_BATCHES"] * plan["MICRO_BATCH_SIZE"]
    for step in range(3):
        first = (step * plan["REPLICAS"] + job.replica) * samples
        rows = {name: torch.from_numpy(each[first:][:samples]) for name, each in data.items()}
        job.step(*(rows[name] for name in plan["INPUTS"]), target=rows.get("target"))
    held = {}
    for layer in (layer for stage in job.stages.values() for layer in stage):
        _, weights, buffers = plan["TRACED"][layer.name]
        held |= zip(weights, layer.module.weights, strict=True)
        held |= {name: module.get_buffer(name) for name in buffers}
    whole = {n: x.full_tensor() if hasattr(x, "full_tensor") else x for n, x in held.items()}
    return {name: each.detach().numpy() for name, each in whole.items()}

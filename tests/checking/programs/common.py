"""A small language model, its data, and ranks that fork once the slow imports are done.

The embedding and the MLPs are large enough to be sampled, and all else is recorded whole.
"""

import multiprocessing.connection
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCAB, WIDTH, HIDDEN, HEAD_WIDTH, SEQ, BATCH, LAYERS = 1202, 64, 1088, 16, 8, 8, 2
OPTIONS = set(sys.argv[2:])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        nn.init.zeros_(self.up.bias)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        normed = self.norm1(x)
        parts = (each(normed) for each in (self.q, self.k, self.v))
        heads = (each.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in parts)
        mixed = functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm2(x)))))


class Model(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        torch.manual_seed(int("other-seed" in OPTIONS))
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        if "large-logits" in OPTIONS:
            self.head.bias = nn.Parameter(torch.full([VOCAB], -100.0))
        if tied:
            self.head.weight = self.embed.weight

    def layers(self):
        return [self.embed, *self.blocks, self.norm, self.head]

    def forward(self, tokens):
        for layer in self.layers():
            tokens = layer(tokens)
        return tokens


def batches(replica=0, replicas=1):
    """Without end: it is for the recorder to stop the program."""
    generator = torch.Generator().manual_seed(1)
    while True:
        tokens, targets = torch.randint(VOCAB, (2, BATCH, SEQ), generator=generator)
        if "padded" in OPTIONS:
            targets[torch.arange(SEQ) > torch.arange(BATCH)[:, None]] = -100
        if "no-targets" in OPTIONS:
            targets[:2] = -100
        yield tokens.chunk(replicas)[replica], targets.chunk(replicas)[replica]


def loss_of(logits, targets):
    return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def on_ranks(function, count):
    def run(rank, store):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        dist.init_process_group("gloo", store.as_uri(), world_size=count, rank=rank)
        function(rank)
        dist.barrier()

    store = Path(tempfile.mkdtemp()) / "store"
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank, store)) for rank in range(count)]
    for each in ranks:
        each.start()
    while alive := [each.sentinel for each in ranks if each.is_alive()]:
        multiprocessing.connection.wait(alive)
        if any(each.exitcode for each in ranks):
            os._exit(1)

"""python in_deepspeed.py RANKS [OPTION...]: DeepSpeed's pipeline engine, or for 0 plain PyTorch."""

import sys

import torch
from common import BATCH, OPTIONS, Model, batches, loss_of, on_ranks

CLIP = 0.1


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def single():
    model = Model(tied=False)
    optimizer = optimizer_for(model)
    for tokens, targets in batches():
        loss_of(model(tokens), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()


def fully_partitioned(rank):
    """Over three ranks, so that the last partitions are padded."""
    model = Model(tied=False)
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": 3},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)[0]
    for tokens, targets in batches():
        engine.backward(loss_of(engine(tokens), targets) * (5 if "scaled" in OPTIONS else 1))
        engine.step()


def on_one_rank(rank):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    (fully_partitioned if "zero-3" in OPTIONS else pipelined)(rank)


def pipelined(rank):
    layers = Model(tied=False).layers()
    module = deepspeed.PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": int("zero" in OPTIONS)},
        "bf16": {"enabled": "bf16" in OPTIONS},
    }
    engine = deepspeed.initialize(model=module, optimizer=optimizer_for(module), config=config)[0]
    replica = 0 if "same-data" in OPTIONS else engine.grid.get_data_parallel_rank()
    for tokens, targets in batches(replica, engine.dp_world_size):
        engine.train_batch(zip(tokens.split(1), targets.split(1), strict=True))


if __name__ == "__main__":
    if ranks := int(sys.argv[1]):
        import deepspeed

        on_ranks(on_one_rank, ranks)
    else:
        single()

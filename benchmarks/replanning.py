"""A real two-process PyTorch pipeline is traced, imported, planned and run again.

usage: replanning.py [STEPS] [--sleep]      needs torch and two idle cores

With --sleep the layers wait instead of computing, which a busy machine disturbs far less.

Every layout runs as `export --to torch` writes it, over gloo on loopback. The layouts take turns,
step by step, so that a machine whose speed drifts slows them all alike.
"""

import json
import os
import runpy
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import torch
import torch.distributed as dist
from torch import nn

import pipesim

GOAL = 0.05
SLEEP_S_PER_ROW = 5e-5
WIDTH, LAYERS, ROWS, MICRO_BATCHES, WARM_UPS = 768, 8, 384, 8, 2
JOB = {
    "model": {
        "inputs": {"x": {"shape": [WIDTH]}},
        "layers": [{"name": f"fc{n}", "op": "linear", "width": WIDTH} for n in range(LAYERS)],
    },
    "batch": {"micro_batch_size": ROWS, "batches_per_step": MICRO_BATCHES},
    "hardware": {"device": "cpu", "count": 2},
    "parallel": {"pipeline": 2},
    "pipeline": {"schedule": "gpipe", "split": [6, 2]},
    "training": {"optimizer": "sgd", "lr": 1e-3, "loss": "squared_error"},
    "runtime": {"framework": "pytorch", "return_outputs": False},
}


class Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        sleep(forward_s)
        ctx.backward_s = backward_s
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        sleep(ctx.backward_s)
        return gradient, None, None


class SleepingLinear(nn.Linear):
    """Its forward pass and its two gradients take equally long, as a matmul's do."""

    def forward(self, x):
        pass_s = SLEEP_S_PER_ROW * len(x)
        return Wait.apply(x, pass_s, pass_s) + Wait.apply(self.bias, 0.0, pass_s)


def step_of(script: Path):
    """One training step of an exported layout, on this rank."""
    torch.manual_seed(0)
    layer = SleepingLinear if "--sleep" in sys.argv else nn.Linear
    model = nn.ModuleDict({f"fc{n}": layer(WIDTH, WIDTH) for n in range(LAYERS)})
    module = runpy.run_path(str(script))
    batch = torch.randn(ROWS * MICRO_BATCHES // module["REPLICAS"], WIDTH)
    step = partial(module["Job"](model).step, batch, target=batch)
    for _ in range(WARM_UPS):
        step()
    return step


def trace(rank: int, folder: Path, steps: int) -> None:
    step = step_of(folder / "0.py")
    every_step = torch.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1)
    with torch.profiler.profile(schedule=every_step) as profiler:
        for _ in range(1 + steps):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(folder / "traces" / f"rank{rank}.json"))


def compare(rank: int, folder: Path, steps: int) -> None:
    times_s = {step_of(script): [] for script in sorted(folder.glob("*.py"))}
    for _ in range(steps):
        for step, own_s in times_s.items():
            dist.barrier()
            start_s = perf_counter()
            step()
            dist.barrier()
            own_s.append(perf_counter() - start_s)
    if rank == 0:
        (folder / "times").write_text(" ".join(str(median(each)) for each in times_s.values()))


def touch_heap() -> None:
    """The profiler's records fragment the heap, which then grows. Faults on those fresh pages would
    slow the traced steps alone, by up to a third in a virtual machine."""
    blocks = [torch.ones(2**24, dtype=torch.uint8) for _ in range(128)]
    del blocks


def process(rank: int, task, folder: Path, steps: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    touch_heap()
    dist.init_process_group("gloo", (folder / task.__name__).as_uri(), rank=rank, world_size=2)
    task(rank, folder, steps)
    dist.destroy_process_group()


def write(scenario, script: Path) -> None:
    script.write_text(pipesim.export(scenario, to="torch").text)


def main(folder: Path, steps: int) -> None:
    # The ranks' glibc keeps what is freed, as a GPU's caching allocator does.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**34), MALLOC_MMAP_THRESHOLD_=str(2**25))
    (folder / "traces").mkdir()
    write(JOB, folder / "0.py")
    (folder / "job.json").write_text(json.dumps(JOB))
    torch.multiprocessing.spawn(process, (trace, folder, steps), nprocs=2)

    traced = pipesim.import_job([folder / "traces", folder / "job.json"], device="cpu").scenario
    print(f"measured over predicted: {traced['variation']}")
    before_s = pipesim.estimate(traced).step_time_s
    plans = {
        "the split alone": pipesim.plan(pipesim.load(traced, {"pipeline.split": None}), top=1),
        "--improve": pipesim.plan(traced, improve=True, top=1),
    }
    for index, result in enumerate(plans.values(), 1):
        write(result.plans[0].scenario, folder / f"{index}.py")
    torch.multiprocessing.spawn(process, (compare, folder, steps), nprocs=2)

    own_s, *planned_s = map(float, (folder / "times").read_text().split())
    print(f"as traced: replayed {1e3 * before_s:.0f} ms, measured {1e3 * own_s:.0f} ms")
    for (name, result), after_s in zip(plans.items(), planned_s, strict=True):
        (best,) = result.plans
        predicted, measured = before_s / best.step_time_s, own_s / after_s
        print(
            f"{name}: {best.schedule} {best.split} x {best.data} replicas, "
            f"{best.batches_per_step} micro-batches of {best.micro_batch_size}\n"
            f"  speed-up predicted {predicted:.3f}, measured {measured:.3f}: "
            f"error {predicted / measured - 1:+.1%} (goal: within {GOAL:.0%})"
        )


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        main(Path(name), next((int(each) for each in sys.argv[1:] if each.isdigit()), 9))

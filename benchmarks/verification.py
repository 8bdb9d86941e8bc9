"""The speed and memory of verification, each against its yardstick in the same run.

    python benchmarks/verification.py [--baseline torch_parity.py] [PART ...]

process    `pipesim verify pytorch_tie_trap` against a parity check through real PyTorch
pass       one GPT-2 training pass on 4 x 128 tokens in fp32, against transformers on the CPU
memory     the peak of a whole GPT-2 verification with SGD, as a multiple of the weights
miniature  the time and peak of `pipesim verify gpt3_175b`
tokens     pretrained GPT-2's greedy tokens, verified over three stages, against `generate`
"""

import argparse
import json
import os
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat

import numpy as np

PIPESIM = [sys.executable, "-m", "pipesim"]
GPT2 = {
    "model": {"transformer": {"family": "gpt2", "layers": 12, "hidden": 768, "heads": 12}},
    "batch": {"micro_batch_size": 1, "batches_per_step": 4, "seq": 128},
    "training": {"optimizer": "sgd", "lr": 1e-3, "steps": 2},
}
GPT2_BYTES = 4 * 123_751_680


def run_process(*command):
    """Its wall time, its peak resident bytes and what it printed."""
    started_s = perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return perf_counter() - started_s, peak_bytes, printed


def whole_process(arguments):
    def best_s(*command):
        return min(run_process(*command)[0] for _ in range(arguments.repeats))

    ours_s = best_s(*PIPESIM, "verify", "pytorch_tie_trap")
    print(f"verify pytorch_tie_trap: {ours_s:.2f} s")
    if arguments.baseline:
        theirs_s = best_s(sys.executable, arguments.baseline, "--start=fork", "--tie=allreduce")
        print(f"real PyTorch: {theirs_s:.2f} s, {theirs_s / ours_s:.1f}x as long (goal: 2x)")


def training_pass(arguments):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    import pipesim
    from pipesim.numerics.arithmetic import Arithmetic
    from pipesim.numerics.data import Feed, initial_weights
    from pipesim.numerics.hooks import Hooks
    from pipesim.numerics.pipelined import PipelinedRun
    from pipesim.numerics.reference import run_reference
    from pipesim.ops.base import Context
    from pipesim.search.prepare import prepare

    setup, fp32 = prepare(pipesim.load("gpt2_pretrained", GPT2)), np.dtype(np.float32)
    weights = initial_weights(setup.graph, 0, fp32)
    batch = Feed(setup.job, setup.graph, fp32).batch(0)
    run = PipelinedRun(setup, weights, Arithmetic(fp32))
    no_dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0)
    model = GPT2LMHeadModel(GPT2Config(n_positions=128, use_cache=False, **no_dropout))
    tokens, target = (torch.from_numpy(batch[name]) for name in ("tokens", "target"))

    def in_torch(parts):
        model.zero_grad()
        for x, y in zip(tokens.chunk(parts), target.chunk(parts), strict=True):
            loss = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())
            (loss / parts).backward()

    def step_in_torch():
        in_torch(4)
        torch.optim.SGD(model.parameters(), 1e-3).step()

    pairs = {
        "whole batch, forward and backward": (
            lambda: run_reference(setup.graph, weights, batch, Context(training=True)),
            lambda: in_torch(1),
        ),
        "four micro-batches and the update": (lambda: run.step(0, batch, Hooks()), step_in_torch),
    }
    for label, pair in pairs.items():
        ours_s, theirs_s = (min(repeat(each, number=1, repeat=arguments.repeats)) for each in pair)
        times = f"{ours_s:.2f} s, PyTorch {theirs_s:.2f} s"
        print(f"GPT-2, {label}: {times}, {ours_s / theirs_s:.2f}x (goal: at most 1.2x)")


def memory(arguments):
    options = [f"--set={key}={json.dumps(value)}" for key, value in GPT2.items()]
    _, peak_bytes, printed = run_process(*PIPESIM, "verify", "gpt2_pretrained", "--json", *options)
    if json.loads(printed)["miniature"]:
        sys.exit("GPT-2 was shrunk, so its peak says nothing. Free some memory.")
    print(f"verify GPT-2: peak {peak_bytes / GPT2_BYTES:.1f}x the weights (goal: under 8x)")


def miniature(arguments):
    time_s, peak_bytes, _ = run_process(*PIPESIM, "verify", "gpt3_175b")
    print(f"verify gpt3_175b: {time_s:.1f} s, {peak_bytes / 1e9:.2f} GB (goal: 10 s, 2 GB)")


def greedy_tokens(arguments):
    import torch
    from transformers import AutoModelForCausalLM

    import pipesim

    name, prompts = "openai-community/gpt2", np.random.default_rng(0).integers(50_000, size=(8, 32))

    def in_torch():
        model, ids = AutoModelForCausalLM.from_pretrained(name), torch.from_numpy(prompts)
        model.generation_config.eos_token_id = None
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32)

    with TemporaryDirectory() as folder:
        np.save(path := f"{folder}/prompts.npy", prompts)
        scenario = {
            "model": {"huggingface": name, "weights": "pretrained"},
            "batch": {"data": path},
            "serving": {"output_tokens": 32},
            "hardware": {"device": "h100-sxm"},
            "parallel": {"pipeline": 3},
        }
        pair = (lambda: pipesim.verify(scenario), in_torch)
        ours_s, theirs_s = (min(repeat(each, number=1, repeat=arguments.repeats)) for each in pair)
    print(f"GPT-2, 8 x 32 tokens: verified in {ours_s:.2f} s, only generated in {theirs_s:.2f} s")


# A child's peak counts what its parent held, so the parts that load models here come last.
PARTS = {"process": whole_process, "memory": memory, "miniature": miniature}
PARTS |= {"pass": training_pass, "tokens": greedy_tokens}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="Default: all.")
    parser.add_argument("--baseline", help="The path of torch_parity.py.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(PARTS)}")
    for name, measure in PARTS.items():
        if name in (arguments.parts or PARTS):
            measure(arguments)
